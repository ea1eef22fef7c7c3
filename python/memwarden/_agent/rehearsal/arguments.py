"""A call's arguments, as a key that is equal for the same kind of work, and the numbers that give its size."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch

from . import findings, values

EXACT = frozenset({type(None), bool, float, str, bytes, slice, torch.dtype, torch.device})
MAX_ITEMS = 4000
# Values are compared up to this size. A call whose work follows from larger ones is not replayed.
MAX_COMPARED_BYTES = 4 << 20


class NotReplayable(Exception):
    pass


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.parts: list[Any] = [*kwargs]
        # Every tensor's dimensions, and the integers in objects such as a cache.
        self.numbers: list[int] = []
        self.tensors: list[Any] = []
        # The lists, dicts and objects that the call could change.
        self.containers: list[Any] = []
        self.arrays: list[Any] = []
        # Some argument shows nothing of its size or contents, as an iterator or a data frame's blocks do.
        self.is_opaque = False
        self.elements = 0
        self._seen: set[int] = set()
        for value in (*args, *kwargs.values()):
            self._add(value, False)
        self.key, self.size = tuple(self.parts), tuple(self.numbers)
        self.structure = hash((len(self.size), *[it for it in self.parts if type(it) is tuple]))

    def _add(self, value: Any, is_in_object: bool) -> None:
        kind, parts = type(value), self.parts
        if kind in EXACT:
            parts.append(repr(value) if kind is slice else value)
        elif kind is int:
            (self.numbers if is_in_object else parts).append(value)
        elif kind is torch.Tensor or kind is torch.nn.Parameter:
            if value.layout is not torch.strided or value.is_nested or value.is_meta:
                raise NotReplayable("it is given a tensor that is not dense")
            parts.append((value.dtype, value.device, value.requires_grad, value.dim()))
            self.numbers += value.shape
            self.tensors.append(value)
            self.elements += value.numel()
        elif len(parts) + len(self.numbers) > MAX_ITEMS:
            raise NotReplayable("its arguments hold too many objects")
        elif isinstance(value, torch.Tensor):
            raise NotReplayable("it is given a subclass of Tensor")
        elif isinstance(value, tuple):
            parts.append((kind, len(value)))
            for item in value:
                self._add(item, is_in_object)
        elif id(value) in self._seen:
            parts.append(kind)
        else:
            self._seen.add(id(value))
            self._add_object(value, is_in_object)

    def _add_object(self, value: Any, is_in_object: bool) -> None:
        kind, parts = type(value), self.parts
        if isinstance(value, (list, dict)):
            parts.append((kind, len(value)) if isinstance(value, list) else (kind, *dict.keys(value)))
            self.containers.append(value)
            for item in contents(value):
                self._add(item, is_in_object)
        elif kind.__name__ == "ndarray":
            parts.append((kind, value.dtype.str, value.ndim))
            self.numbers += value.shape
            self.arrays.append(value)
        elif kind is range or (kind.__module__ == "numpy" and getattr(value, "shape", None) == ()):
            parts.append(value)
        elif isinstance(value, (type, Enum, torch.nn.Module)):
            parts.append(id(value))
        elif (callable(value) and hasattr(value, "__name__")) or not hasattr(value, "__dict__"):
            parts.append(kind)
            self.is_opaque = True
        else:
            parts.append((kind, *vars(value)))
            self.containers.append(value)
            for item in contents(value):
                self._add(item, True)

    def digest(self, of_numbers: bool) -> tuple[Any, ...]:
        """For a call that looks at its inputs' values: all of them, or only whether each is all true."""
        digests: list[Any] = []
        for tensor in self.tensors:
            if values.state(tensor) != values.TRUE or (tensor.is_floating_point() and not of_numbers):
                digests.append(None)
            elif not of_numbers:
                digests.append(tensor.nbytes > MAX_COMPARED_BYTES or bool(values.on_host(tensor).all()))
            elif tensor.nbytes <= MAX_COMPARED_BYTES:
                digests.append(_hash(values.on_host(tensor)))
            else:
                digests.append((tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version))
        return (*digests, *(hash(it.tobytes()) for it in self.arrays if of_numbers or it.dtype.kind != "f"))

    def host_indices(self) -> tuple[int, ...]:
        """In a GPU job, integers on the host are usually lengths. The rehearsal can't see a call read them."""
        on_host = (it for it in self.tensors if not it.is_cuda and it.dtype in values.INDEX_TYPES and it.dim() == 1)
        return tuple(map(_hash, on_host)) if findings.has_gpu else ()

    def host_arguments(self) -> tuple[int, ...]:
        """A method may prepare its inputs on the host, where any integer may set a size unnoticed."""
        if self.is_opaque:
            raise NotReplayable("it is given an object whose size can't be seen")
        tensors = (it for it in self.tensors if not it.is_cuda and it.dtype in values.INDEX_TYPES)
        return (*map(_hash, tensors), *(hash(it.tobytes()) for it in self.arrays if it.dtype.kind != "f"))

    def let_go(self) -> Callable[[], list[Any]]:
        """A call may free what a cache held, and must be able to. Gives a way to get the tensors that still live."""
        references, self.tensors = list(map(weakref.ref, self.tensors)), []
        return lambda: [it() for it in references]


def holders(tensor: Any) -> int:
    """How many references there are to a tensor and to its storage. A graph that saves it adds one."""
    return int(tensor._use_count() + torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


def contents(container: Any) -> list[Any]:
    if isinstance(container, list):
        return list(container)
    return list(dict.values(container if isinstance(container, dict) else vars(container)))


def _hash(tensor: Any) -> int:
    plain = tensor.detach().contiguous()
    return hash(ctypes.string_at(plain.data_ptr(), plain.nbytes))


def note_contents(containers: list[Any]) -> list[list[Any]]:
    """For `changes` to compare with. It keeps no tensor alive."""
    return [[weakref.ref(it) if isinstance(it, torch.Tensor) else it for it in contents(each)] for each in containers]


def _is_same(earlier: Any, value: Any) -> bool:
    return earlier() is value if isinstance(value, torch.Tensor) and type(earlier) is weakref.ref else earlier is value


def changes(containers: list[Any], before: list[list[Any]]) -> list[tuple[int, Any, Any]]:
    """What a call has put into its arguments: which container, under which key, and the value.

    A list is replaced whole, and has no key.
    """
    found: list[tuple[int, Any, Any]] = []
    for index, (container, earlier) in enumerate(zip(containers, before, strict=True)):
        now = contents(container)
        same = list(map(_is_same, earlier, now))
        if all(same) and len(now) == len(earlier):
            continue
        if isinstance(container, list):
            found.append((index, None, now))
        elif len(now) < len(earlier):
            raise NotReplayable("it removes entries from its arguments")
        else:
            entries = enumerate(dict.items(container if isinstance(container, dict) else vars(container)))
            found += [(index, name, it) for at, (name, it) in entries if at >= len(same) or not same[at]]
    return found


def put(container: Any, name: Any, value: Any) -> None:
    if isinstance(container, list):
        container[:] = value or ()
    else:
        (container if isinstance(container, dict) else vars(container))[name] = value
