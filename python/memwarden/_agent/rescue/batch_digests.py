"""A few numbers for each field of a batch, which tell whether another batch holds the same data."""

from __future__ import annotations

import math
import sys
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

MAX_DEPTH, MAX_ITEMS, MAX_FIELDS = 4, 16, 64
# Another CPU may round differently. In an image or a sound, that can change many elements by a whole level.
TOLERANCE, LARGE_TOLERANCE, LARGE_ELEMENTS = 1e-4, 1e-2, 1000
# A larger array is sampled.
MAX_ELEMENTS = 1 << 18
# A longer word is a path or an id, which may differ between attempts and is not trained on.
MAX_WORD_CHARACTERS = 16

# A field's shape, a sum of its elements, and by how much that sum may differ.
Digest = tuple[tuple[int, ...], float, float]


def of_batch(batch: Any) -> dict[str, Digest]:
    return dict(islice(_fields(batch, "batch", 0), MAX_FIELDS))


def are_same(first: Digest | None, second: Digest | None) -> bool:
    if first is None or second is None:
        return first is second
    return first[0] == second[0] and abs(first[1] - second[1]) <= max(first[2], second[2])


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, Digest]]:
    if isinstance(value, (str, bytes)):
        if isinstance(value, bytes) or len(value) <= MAX_WORD_CHARACTERS or len(value.split()) > 1:
            yield name, ((), zlib.crc32(value if isinstance(value, bytes) else ascii(value).encode()), 0)
    elif (tensor := _as_tensor(value)) is not None:
        yield name, _of_tensor(tensor)
    elif depth < MAX_DEPTH:
        items: Any
        if isinstance(value, Mapping):
            items = ((f"[{key!r}]", it) for key, it in value.items() if isinstance(key, (str, int)))
        elif isinstance(value, (list, tuple)):
            items = ((f"[{index}]", it) for index, it in enumerate(value))
        else:
            items = ((f".{key}", it) for key, it in getattr(value, "__dict__", {}).items())
        for label, item in islice(items, MAX_ITEMS):
            yield from _fields(item, name + label, depth + 1)


def _as_tensor(value: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        return value if value.layout == torch.strided and not value.is_nested else None
    is_numbers = type(value) in (list, tuple) and set(map(type, value)) <= {bool, int, float}
    try:
        if hasattr(type(value), "__array_interface__"):
            return torch.from_numpy(sys.modules["numpy"].array(value, order="C"))
        return torch.tensor(value) if is_numbers or isinstance(value, (int, float)) else None
    except (KeyError, OverflowError, RuntimeError, TypeError, ValueError):
        return None


def _of_tensor(tensor: Any) -> Digest:
    torch, shape = sys.modules["torch"], tuple(tensor.shape)
    elements = tensor.detach().reshape(-1)[:: tensor.numel() // MAX_ELEMENTS + 1]
    if not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.uint8):
        return shape, zlib.crc32(repr(elements.tolist()).encode()), 0
    elements = (elements.abs() if tensor.is_complex() else elements).double().nan_to_num(0, 0, 0)
    # The weights have no period, so rows in another order give another sum.
    weights = torch.arange(1, len(elements) + 1, dtype=torch.float64, device="cpu").square().mul(math.sqrt(2)).cos()
    tolerance = LARGE_TOLERANCE if len(elements) > LARGE_ELEMENTS else TOLERANCE
    return shape, float((elements * weights).sum()), tolerance * float(elements.norm())
