"""Large tensors on the host that a rehearsal leaves unfilled: random weights, and copies of checkpoints and devices.

Untouched pages take no memory and read as zeros. `fit` adds their size to what it measures.
"""

from __future__ import annotations

import math
import mmap
import weakref
from typing import Any

import torch

from . import host_pages

MIN_WEIGHT_BYTES = 1 << 20
# A random tensor that is not a weight is left unfilled only from this size, since its values may affect the job.
MIN_DATA_BYTES = 64 << 20
# The kernel may refuse so large a request, unless it is told that the pages won't be used.
MIN_UNRESERVED_BYTES = 1 << 30
MAP_NORESERVE = 0x4000
RANDOM_FILLS = frozenset({"aten::normal_", "aten::uniform_"})
# The in-place operations that weight initialisers use.
INITIALISERS = RANDOM_FILLS | {f"aten::{it}_" for it in ("fill", "zero", "erfinv", "mul", "add", "div", "clamp")}

# Where each mapped file starts and ends.
_files: dict[int, int] = {}


def add_file(storage: Any) -> None:
    _files[storage.data_ptr()] = storage.data_ptr() + storage.nbytes()
    weakref.finalize(storage, _files.pop, storage.data_ptr(), None)


def _is_mapped(tensor: Any) -> bool:
    address = tensor.data_ptr()
    return any(start <= address < end for start, end in list(_files.items()))


def _is_unfilled(tensor: Any) -> bool:
    return "_memwarden_unfilled" in vars(tensor.untyped_storage())


def _needs_no_reading(tensor: Any) -> bool:
    is_weight = tensor.nbytes >= MIN_WEIGHT_BYTES and tensor.is_floating_point()
    return is_weight and (_is_unfilled(tensor) or _is_mapped(tensor))


def unfilled_base(array: Any) -> Any:
    """Returns the unfilled tensor that a NumPy array is a view of, or None."""
    base = getattr(array, "base", None)
    return base if isinstance(base, torch.Tensor) and _is_unfilled(base) else None


def is_packed_weight(tensor: Any) -> bool:
    """Quantised checkpoints pack their weights into 32-bit integers, which must not be mistaken for indices."""
    return tensor.dtype is torch.int32 and not tensor.is_cuda and tensor.dim() > 1 and _is_mapped(tensor)


def unfilled(shape: Any, dtype: torch.dtype) -> Any:
    size = math.prod(shape) * dtype.itemsize
    if size < MIN_UNRESERVED_BYTES:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        tensor = torch.frombuffer(pages, dtype=dtype).view(shape)
    leave_unfilled(tensor)
    return tensor


def _is_dense(tensor: Any) -> bool:
    """Its elements lie side by side, in whatever order."""
    span = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return bool(span == tensor.numel())


def leave_unfilled(tensor: Any) -> None:
    """Skips filling a tensor that the job would overwrite. It must read as zeros, as reused heap memory may not."""
    storage = tensor.untyped_storage()
    if _is_unfilled(tensor) or _is_mapped(tensor):
        return
    is_pinned = host_pages.is_pinned(storage)
    if tensor.nbytes >= storage.nbytes():
        (host_pages.overwrite if is_pinned else host_pages.discard)(storage, storage.data_ptr(), storage.nbytes())
        storage._memwarden_unfilled = True
    elif _is_dense(tensor) and (storage.resizable() or is_pinned):
        host_pages.overwrite(storage, tensor.data_ptr(), tensor.nbytes)
    else:
        # The pages also hold other elements, or belong to an array that may outlive the storage.
        tensor.detach().zero_()


def skip(op: Any, args: tuple[Any, ...]) -> Any:
    """The result of an operation on the host that needn't be done, or None."""
    name, first = op.name, args[0]
    if name == "aten::cat":
        if first and _needs_no_reading(first[0]) and all(it.dtype == first[0].dtype for it in first):
            shape = torch.cat([it.new_empty(it.shape, device="meta") for it in first], *args[1:]).shape
            return unfilled(shape, first[0].dtype)
        return None
    if not isinstance(first, torch.Tensor) or first.untyped_storage().nbytes() < MIN_WEIGHT_BYTES:
        return None
    is_random = name in RANDOM_FILLS and first.nbytes >= (MIN_WEIGHT_BYTES if first.requires_grad else MIN_DATA_BYTES)
    if is_random or (name == "aten::copy_" and isinstance(args[1], torch.Tensor) and _needs_no_reading(args[1])):
        leave_unfilled(first)
        return first
    if _is_unfilled(first) and name in INITIALISERS:
        return first
    if op.writes_every_element and _is_dense(first):
        host_pages.expect_write(first.untyped_storage(), first.data_ptr(), first.nbytes)
    if first.nbytes == first.untyped_storage().nbytes():
        vars(first.untyped_storage()).pop("_memwarden_unfilled", None)
    return None
