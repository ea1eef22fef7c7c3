"""Looking inside an object through C code alone, so that none of the job's own methods run."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

from ..core import link

mro_of: Callable[[type], tuple[type, ...]] = type.__dict__["__mro__"].__get__
namespace_of: Callable[[type], Any] = type.__dict__["__dict__"].__get__
_flags_of: Callable[[type], int] = type.__dict__["__flags__"].__get__
_size_of: Callable[[type], int] = type.__dict__["__basicsize__"].__get__
_base_of: Callable[[type], type] = type.__dict__["__base__"].__get__
_POINTER_BYTES = tuple.__itemsize__
_IMMUTABLE, _HEAP_TYPE = 1 << 8, 1 << 9
# Striding through an unindexed collection touches every item, which takes time and, after a fork, copies pages.
MAX_STRIDED_LENGTH = 500_000
# Multiples of the golden ratio spread evenly, and never repeat.
_GOLDEN = 0.6180339887498949

LEAVES = frozenset(map(id, (str, bytes, int, float, complex, bytearray)))
# Things that hold nothing of the job's, or that are reached as roots.
INERT = frozenset(
    map(
        id,
        (
            type(None),
            bool,
            types.ModuleType,
            types.CodeType,
            types.WrapperDescriptorType,
            types.MethodDescriptorType,
            types.ClassMethodDescriptorType,
            types.GetSetDescriptorType,
            types.MemberDescriptorType,
        ),
    )
)
_NOT_OWNERS = ("builtins.bytes", "builtins.memoryview", "mmap.mmap", "pickle.PickleBuffer", "_ctypes._CData")
_COLLECTIONS = {id(kind): kind for kind in (dict, list, tuple, set, frozenset, deque)}


def qualified(kind: type) -> str:
    module = namespace_of(kind).get("__module__")
    if type(module) is not str:
        module = type.__dict__["__module__"].__get__(kind) if not _flags_of(kind) & _HEAP_TYPE else ""
    return f"{module}.{type.__dict__['__name__'].__get__(kind)}"


def _adds_c_fields(kind: type) -> bool:
    """Cython's classes, such as pandas' blocks, can have the flags of one that was written in Python."""
    space = namespace_of(kind)
    pointers = ("__dict__" in space) + ("__weakref__" in space)
    if "__slots__" in space:
        pointers += sum(type(it) is types.MemberDescriptorType for it in list(space.values()))
    return _size_of(kind) - _size_of(_base_of(kind)) > pointers * _POINTER_BYTES


class Shape:
    """What can be learnt of a class's instances without asking them."""

    __slots__ = ("attributes", "base", "collection", "may_export", "opaque", "size", "slots")

    def __init__(self, kind: type, special: dict[str, Any]) -> None:
        self.size: Callable[[Any], int] | None = None
        self.attributes: Callable[[Any], Any] | None = None
        self.slots: list[tuple[str, Callable[[Any], Any]]] = []
        self.collection: Any = None
        # The nearest base that has a handler of its own: its name, and the class.
        self.base: tuple[str, type] | None = None
        # True if the class has C fields, which only the garbage collector's traversal can show.
        self.opaque = False
        for base in mro_of(kind)[:-1]:
            space, flags = namespace_of(base), _flags_of(base)
            if self.size is None and type(size := space.get("__sizeof__")) is types.MethodDescriptorType:
                self.size = size
            getter = space.get("__dict__")
            if self.attributes is None and id(type(getter)) in INERT and getter is not None:
                self.attributes = getter.__get__
            if "__slots__" in space:
                members = [(key, it) for key, it in list(space.items()) if type(it) is types.MemberDescriptorType]
                self.slots += [(f".{key}", member.__get__) for key, member in members]
            self.opaque |= bool(flags & _IMMUTABLE) or not flags & _HEAP_TYPE or _adds_c_fields(base)
            self.collection = self.collection or _COLLECTIONS.get(id(base))
            if self.base is None and (name := qualified(base)) in special:
                self.base = (name, base)
        self.opaque |= self.attributes is None and not self.slots
        # An extension's object may export its memory as a buffer. A view or a memory map exports memory it doesn't own.
        self.may_export = self.size is None and not any(
            qualified(base) in _NOT_OWNERS or type(namespace_of(base).get("__buffer__")) is types.FunctionType
            for base in mro_of(kind)
        )


def sample(collection: Any, base: Any, sample_size: int) -> tuple[int, list[Any]]:
    """A collection's length, and up to about `sample_size` items (pairs, for a dict), the same ones each time."""
    length = base.__len__(collection)
    if length > sample_size and (base is list or base is tuple):
        # Even strides would fall in step with a period in the data.
        width = length / sample_size
        get = base.__getitem__
        return length, [get(collection, int((index + index * _GOLDEN % 1) * width)) for index in range(sample_size)]
    view = dict.items(collection) if base is dict else collection
    items = iter(view) if base is dict else base.__iter__(collection)
    if length <= sample_size or base is set or base is frozenset:
        return length, list(islice(items, sample_size))
    if length <= MAX_STRIDED_LENGTH and not link.forked:
        return length, list(islice(items, 0, None, length // sample_size | 1))
    newest = reversed(view) if base is dict else base.__reversed__(collection)
    return length, [*islice(items, sample_size // 2), *islice(newest, sample_size // 2)]


_CODE_MODULES = ("typing.", "inspect.", "re.", "enum.", "dataclasses.", "torch._ops.", "sympy.core.assumptions.")
_CALLABLE_HOLDERS = ("functools.", "builtins.method")


def is_code(kind: type) -> bool:
    """Whether instances of `kind` are functions or classes of any sort, or metadata about them."""
    for base in mro_of(kind)[:-1]:
        name, members = qualified(base), namespace_of(base)
        is_native = any(type(members.get(slot)) is types.WrapperDescriptorType for slot in ("__call__", "__get__"))
        if is_native and not name.startswith(_CALLABLE_HOLDERS):
            return True
        if name.startswith(_CODE_MODULES) and name not in ("typing.Generic", "typing.Protocol"):
            return True
    return False
