"""The Python state that a call can read or change, apart from its arguments.

A call can be replayed only while that state stays as it was, and only if the call leaves it alone. So a model that
counts its own steps, reads the trainer's, or keeps what it computes, goes on running its own code.

The state is found from names. Starting at `forward`, every name that reachable code mentions is looked up on every
reachable object. That finds more than the call really touches, which costs only speed.
"""

from __future__ import annotations

import gc
import random
import sys
import weakref
from collections import deque
from collections.abc import Iterable
from functools import cache, partial
from itertools import compress
from operator import attrgetter
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from ..core import sources
from . import findings
from .values import UNKNOWN
from .values import state as state_of

SCALARS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
CONTAINERS = (list, tuple, dict, set, deque)
# A longer container is known by its length alone.
MAX_ITEMS = 64
MAX_OBJECTS = 20_000
# A module's own tables. Their entries are looked up like attributes.
TABLES = ("_modules", "_parameters", "_buffers")
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Batch normalization counts its batches, and weight normalization sets its weight anew in each call.
IGNORED = frozenset({"num_batches_tracked", "__dict__", "__class__", *TABLES})
REBOUND = frozenset({"weight"})

_requires_grad = attrgetter("requires_grad")
_all: weakref.WeakSet[State] = weakref.WeakSet()


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    names = {*code.co_names, *(it for it in code.co_consts if type(it) is str and it.isidentifier())}
    return frozenset(names.union(*(_names_in(it) for it in code.co_consts if type(it) is CodeType))) - IGNORED


@cache
def _members(kind: type) -> dict[str, list[Any]]:
    """A class's methods and plain values, with those that it overrides. PyTorch's own need no watching."""
    members: dict[str, list[Any]] = {}
    for base in kind.__mro__:
        if not sources.is_foundation(sources.file_of(base)):
            for name, member in vars(base).items():
                members.setdefault(name, []).append(member)
    return members


def _own_fields(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


class _Search:
    def __init__(self, roots: Iterable[Any], names: Iterable[str]) -> None:
        self.names = {"training", *names}
        self.seen: dict[int, Any] = {}
        # Each object's fields and its class's members, with the names that have been looked up there.
        self.objects: list[tuple[Any, dict[str, list[Any]], set[str]]] = []
        self.entries: dict[tuple[int, str], tuple[Any, str]] = {}
        self.cells: list[CellType] = []
        self.owners: list[Any] = []
        self.queue = list(roots)
        while self.queue:
            while self.queue and len(self.seen) < MAX_OBJECTS:
                self._visit(self.queue.pop())
            self.queue.clear()
            for fields, members, done in self.objects:
                for name in ((self.names & fields.keys()) | (self.names & members.keys())) - done:
                    done.add(name)
                    self.queue += members.get(name, ())
                    if name in fields:
                        self._watch(fields, name)

    def _watch(self, fields: Any, name: str) -> None:
        self.entries[id(fields), name] = fields, name
        self.queue.append(fields[name])

    def _visit(self, value: Any) -> None:
        kind: Any = type(value)
        if kind in SCALARS or id(value) in self.seen or issubclass(kind, torch.Tensor):
            return
        self.seen[id(value)] = value
        if kind is FunctionType:
            self._visit_function(value)
        elif kind is MethodType:
            self.queue += value.__func__, value.__self__
        elif issubclass(kind, partial):
            self.queue += value.func, *value.args, *value.keywords.values()
        elif issubclass(kind, (staticmethod, classmethod, property)):
            self.queue.append(value.fget if issubclass(kind, property) else value.__func__)
        elif kind is weakref.ref:
            self.queue.append(value())
        elif kind in weakref.ProxyTypes:
            self.queue += [getattr(getattr(value, "__repr__", None), "__self__", None)] if _is_alive(value) else []
        elif issubclass(kind, CONTAINERS):
            self._visit_container(value)
        elif issubclass(kind, torch.nn.Module):
            self._visit_module(value)
        elif issubclass(kind, type):
            if sources.has_users_code(value):
                self.objects.append((_ClassFields(value), {}, set()))
        elif (fields := _own_fields(value)) is not None:
            file = fields.get("__file__") or "<frozen>" if issubclass(kind, ModuleType) else None
            is_namespace = kind.__name__.endswith("Namespace")
            if sources.is_users(file) if file else is_namespace or _members(kind):
                self._add(value, fields, _members(kind))

    def _add(self, owner: Any, fields: Any, members: dict[str, list[Any]]) -> None:
        self.owners.append(owner)
        self.objects.append((fields, members, set()))

    def _visit_container(self, value: Any) -> None:
        if len(value) > MAX_ITEMS:
            return
        items = list(dict.values(value) if isinstance(value, dict) else value)
        self.queue += items
        # Holding a dict of tensors would keep them alive.
        if isinstance(value, dict) and all(type(it) in SCALARS for it in items):
            self.objects.append((value, {}, set()))

    def _visit_module(self, module: Any) -> None:
        fields = _own_fields(module)
        # A scripted module keeps all this in C++.
        if not all(isinstance(fields.get(it), dict) for it in TABLES):
            return
        self._add(module, fields, _members(module.__class__))
        self.queue += [it for name in HOOKS for it in fields.get(name, {}).values()]
        self.queue += fields["_modules"].values()
        if type(module).__module__.startswith("torch.nn.modules."):
            self.names.update(fields.keys() & {"p", "inplace", "dropout"})
        for table in TABLES:
            for name in fields[table].keys() - IGNORED:
                self.entries[id(fields[table]), name] = fields[table], name
        self.objects.append((fields["_modules"], {}, set()))

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        self.queue.append(vars(function).get("__wrapped__"))
        if sources.is_foundation(code.co_filename):
            return
        self.names |= _names_in(code)
        self.owners.append(function)
        for name in _names_in(code) & function.__globals__.keys():
            value = function.__globals__[name]
            if type(value) is FunctionType or issubclass(type(value), (type, ModuleType)):
                self.queue.append(value)
            elif sources.is_users(code.co_filename) or type(value) in (bool, int, float, list):
                self._watch(function.__globals__, name)
        for cell in function.__closure__ or ():
            value = _contents(cell)
            self.queue.append(value)
            if type(value) in SCALARS or (type(value) in CONTAINERS and sources.is_users(code.co_filename)):
                self.cells.append(cell)


class _ClassFields(dict[str, Any]):
    """A class's plain values, whose table is no `dict`."""

    def __init__(self, kind: type) -> None:
        super().__init__({name: it for name, it in vars(kind).items() if type(it) in SCALARS or type(it) in CONTAINERS})
        self.kind = kind


def _is_alive(proxy: Any) -> bool:
    try:
        return bool(proxy.__class__)
    except ReferenceError:
        return False


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _token(value: Any) -> Any:
    """Equal for values that lead to the same work."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if issubclass(kind, torch.Tensor):
        return None if torch.nn.parameter.is_lazy(value) else (value.shape, value.dtype, value.device)
    if issubclass(kind, CONTAINERS):
        return len(value)
    return (kind, value.__code__) if kind is FunctionType else kind if kind is MethodType else id(value)


def _items(container: Any) -> Any:
    if len(container) > MAX_ITEMS:
        return len(container)
    items = dict.values(container) if isinstance(container, dict) else container
    return tuple([it if type(it) in SCALARS else id(it) for it in items])


def _is_counter(value: Any) -> bool:
    return type(value) is torch.Tensor and value.numel() == 1 and not (value.requires_grad or value.is_inference())


def _count(counter: Any) -> int | None:
    """A counter of unknown value is ignored, since a read of it is reported as a guess. Spectral norm has one."""
    return None if state_of(counter) == UNKNOWN else counter._version


class State:
    """It holds the objects' fields and not the objects, and lets go when one dies, so that it keeps nothing alive."""

    def __init__(self, *names: str) -> None:
        self._names = names
        self._numbers: dict[Any, int] = {}
        self._drop()
        _all.add(self)

    def _drop(self, *_: object) -> None:
        self._fields: list[Any] = []
        self._keys: list[str] = []
        self._cells: list[CellType] = []
        self._classes: list[tuple[type, str]] = []
        self._references: list[Any] = []
        self._scalars: list[Any] = []
        # Every object's fields, and how many there were. A call may add one.
        self._tables: list[Any] = []
        self._lengths: list[int] = []
        self._ids: list[int] | None = None

    def _search(self, roots: tuple[Any, ...]) -> None:
        self._drop()
        search = _Search(roots, self._names)
        for fields, name in search.entries.values():
            if type(fields) is _ClassFields:
                self._classes.append((fields.kind, name))
            else:
                self._fields.append(fields)
                self._keys.append(name)
        self._tables = [it for it, _, _ in search.objects if type(it) is not _ClassFields]
        self._lengths = list(map(len, self._tables))
        self._cells, own = search.cells, weakref.ref(self)

        def drop(_: object) -> None:
            if (state := own()) is not None:
                state._drop()

        for owner in search.owners:
            if type(owner).__weakrefoffset__:
                self._references.append(weakref.ref(owner, drop))

    def _values(self) -> list[Any]:
        values = list(map(dict.get, self._fields, self._keys))
        return [*values, *map(_contents, self._cells), *(vars(kind).get(name) for kind, name in self._classes)]

    def _index(self, values: list[Any]) -> None:
        kinds = list(map(type, values))
        self._ids, self._tokens = list(map(id, values)), tuple(map(_token, values))
        # They are kept so that no other object can take their ids.
        self._scalars = [it for it in values if type(it) in SCALARS]
        self._is_tensor = [issubclass(it, torch.Tensor) for it in kinds]
        self._is_container = [issubclass(it, CONTAINERS) and it is not tuple for it in kinds]
        self._is_counter = list(map(_is_counter, values))
        self._number = self._numbers.setdefault(self._tokens, len(self._numbers))

    def _has_new_objects(self, values: list[Any]) -> bool:
        changed = (it for it, old in zip(values, self._ids or (), strict=False) if id(it) != old)
        return any(type(it) not in SCALARS and not isinstance(it, torch.Tensor) for it in changed)

    def read(self, *roots: Any) -> tuple[Any, ...]:
        """Equal for states that lead to the same work."""
        with torch._C.DisableTorchFunction():
            if list(map(len, self._tables)) != self._lengths:
                self._drop()
            if self._ids is None or list(map(id, values := self._values())) != self._ids:
                if self._ids is None or self._has_new_objects(values):
                    self._search(roots)
                self._index(values := self._values())
            tensors = list(compress(values, self._is_tensor))
            return (
                self._number,
                bytes(map(_requires_grad, tensors)),
                # A model is moved or cast in place.
                tuple(_token(it) for it in tensors[:1] + tensors[-1:]),
                tuple(map(_items, compress(values, self._is_container))),
                tuple(map(_count, compress(values, self._is_counter))),
            )

    def tensor_ids(self) -> dict[tuple[int, str], int]:
        """To see whether a call puts a tensor of its own making where the job can find it later."""
        places = zip(self._fields, self._keys, self._values(), strict=False)
        kept = (it for it in places if type(it[2]) is torch.Tensor and it[1] not in REBOUND)
        return {(id(fields), name): id(value) for fields, name, value in kept}

    def table(self, address: int) -> Any:
        """The fields that `tensor_ids` names by this address."""
        return next(it for it in self._fields if id(it) == address)

    def snapshot(self) -> dict[str, Any]:
        """For the log, which says what a call has changed."""
        names = [*self._keys, *("a closure's variable" for _ in self._cells), *(it[1] for it in self._classes)]
        pairs = enumerate(zip(names, self._values(), strict=False))
        return {f"{name}#{at}": _items(it) if isinstance(it, CONTAINERS) else _token(it) for at, (name, it) in pairs}


def random_state() -> tuple[Any, ...]:
    """A call that draws on the host may take another path next time. On a GPU, dropout draws on the device."""
    numpy = sys.modules.get("numpy.random")
    return (
        hash(random.getstate()),
        numpy and (state := numpy.get_state(legacy=False)["state"]).get("pos"),
        numpy and int(state.get("key", [0])[0]),
        findings.has_gpu and hash(tuple(torch.default_generator.get_state().view(torch.int64).tolist())),
    )


def _before_collection(phase: str, info: dict[str, int]) -> None:
    """Fields that refer back to their owner would keep it from being collected."""
    if phase == "start" and info["generation"] == 2:
        for state in list(_all):
            state._drop()


gc.callbacks.append(_before_collection)
