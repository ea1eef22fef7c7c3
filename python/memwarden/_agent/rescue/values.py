"""A quick look at a variable's value: whether it has changed, how large it is, and which arrays it holds."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from ..core import link
from .owners import SCALARS, has_base

# A collection longer than `MAX_ITEMS` is sampled. One of plain scalars is hashed up to `MAX_SCALAR_ITEMS`.
MAX_ITEMS, MAX_SCALAR_ITEMS, SAMPLED_ITEMS = 4096, 200_000, 64
MAX_DEPTH, MAX_VISITS = 6, 20_000
# Some elements of some arrays are read, since a write through `.data` changes no version number.
READ_ARRAYS, READ_ELEMENTS = 64, 1024
# Roughly what a number takes in a pickle.
ITEM_BYTES = 8
COLLECTIONS = (dict, list, tuple, set, frozenset, deque)


def spread(count: int, at_most: int) -> range:
    return range(0, count, (count - 1) // at_most + 1) if count else range(0)


def is_numpy(value: object) -> bool:
    return type(value).__name__ == "ndarray" and type(value).__module__ == "numpy"


def as_array(value: Any) -> Any:
    """The tensor or NumPy array that holds its elements, if they can be read and written in the usual way."""
    torch, kind = sys.modules["torch"], type(value)
    if issubclass(kind, torch.Tensor):
        # A rank has only its own shard.
        value = vars(value).get("_local_tensor", value)
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        if not is_plain or value.is_meta or value.is_quantized or value.is_nested:
            return None
        # FSDP frees the storage beneath a parameter between its uses.
        return value if value.untyped_storage().nbytes() or not value.numel() else None
    return value if is_numpy(value) and not value.dtype.hasobject and value.flags.writeable else None


def array_bytes(array: Any) -> int:
    return int(array.nbytes if is_numpy(array) else array.numel() * array.element_size())


def _elements(array: Any) -> object:
    if is_numpy(array):
        return array.flat[:: spread(array.size, READ_ELEMENTS).step].tobytes()
    if not array.numel():
        return ""
    torch, places = sys.modules["torch"], spread(array.numel(), READ_ELEMENTS)
    if array.is_contiguous():
        return repr(array.detach().view(-1)[:: places.step].tolist())
    # `take` doesn't support every dtype.
    with suppress(RuntimeError):
        return repr(array.detach().take(torch.tensor(places, device=array.device)).tolist())
    return ""


class Look:
    def __init__(self, value: Any) -> None:
        self.bytes = 0.0
        # Arrays, and any other objects that are neither scalars nor collections.
        self.arrays: list[Any] = []
        self.objects: list[Any] = []
        self._parts: list[object] = []
        try:
            self._visit(value, 1, 0)
            chosen = (as_array(self.arrays[index]) for index in spread(len(self.arrays), READ_ARRAYS))
            self.signature = hash((*self._parts, *map(_elements, chosen)))
        except Exception as error:
            # Another thread has changed it, or it is a kind of tensor that can't be read.
            link.reraise_if_jobs(error)
            self.signature, self.arrays = id(value), []
        del self._parts

    def _visit(self, value: Any, weight: float, depth: int) -> None:
        kind = type(value)
        self.bytes += weight * (len(value) if kind in (str, bytes) else ITEM_BYTES)
        if kind in SCALARS:
            # Hashes alone would not tell -1 from -2, or 1 from True.
            self._parts.append(value if kind in (str, bytes) else hex(value) if kind is int else repr(value))
        elif (array := as_array(value)) is not None:
            self.arrays.append(value)
            self.bytes += weight * array_bytes(array)
            has_version = not is_numpy(array) and not array.is_inference()
            self._parts += [tuple(array.shape), array._version if has_version else None]
        elif (base := next((it for it in COLLECTIONS if issubclass(kind, it)), None)) is not None:
            self._visit_items(value, base, weight, depth)
        else:
            self.objects.append(value)
            # NumPy's scalars are made anew all the time, often at one address.
            is_number = kind.__module__ == "numpy" and has_base(kind, "generic", "numpy")
            self._parts.append(value.tobytes() if is_number else id(value))

    def _visit_items(self, collection: Any, base: Any, weight: float, depth: int) -> None:
        length = base.__len__(collection)
        self._parts.append(length)
        if not length or depth == MAX_DEPTH or len(self._parts) > MAX_VISITS:
            return
        items: Sequence[Any]
        if base in (list, tuple) and length > MAX_SCALAR_ITEMS:
            items = [base.__getitem__(collection, index) for index in spread(length, SAMPLED_ITEMS)]
        else:
            each = chain.from_iterable(dict.items(collection)) if base is dict else base.__iter__(collection)
            items = tuple(islice(each, MAX_SCALAR_ITEMS))
        if len(items) > SAMPLED_ITEMS and set(map(type, items)) <= SCALARS:
            self._parts.append(hash(items))
            items = items[:: spread(len(items), SAMPLED_ITEMS).step]
        elif len(items) > MAX_ITEMS:
            # An odd step takes both a dict's keys and its values.
            items = items[:: spread(len(items), SAMPLED_ITEMS).step | 1]
        for item in items:
            self._visit(item, weight * length * (2 if base is dict else 1) / len(items), depth + 1)
