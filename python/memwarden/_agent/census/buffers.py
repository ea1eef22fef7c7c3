"""Objects whose memory lies outside Python's heap: tensors, arrays, images and Arrow data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .names import Name, class_name

if TYPE_CHECKING:
    from .walk import Walk

# A tensor's Python object, its C++ object and its storage's, which matter when scalars are kept by the million.
TENSOR_BYTES = 480
ARRAY_BYTES = 128


class Storages:
    """Blocks of memory by address, so that views and other wrappers of one block count it once."""

    def __init__(self) -> None:
        self.counted: set[int] = set()
        self.open: dict[int, list[Any]] = {}

    def claim(self, address: int, size: int, name: Name, weight: float, in_graph: bool = False) -> None:
        if address in self.counted or not address or not size:
            return
        entry = self.open.setdefault(address, [name, size, weight, in_graph, 0])
        entry[4] += 1

    def settle(self) -> None:
        for name, size, weight, in_graph, claims in self.open.values():
            # A few claims are one item's own views. A block that many sampled items share is stored once.
            held = size * (weight if claims <= (3 if in_graph else 1) else 1)
            name.bytes += held
            if in_graph:
                name.add("graph_bytes", held)
        self.counted.update(self.open)
        self.open = {}


def pool_of(tensor: Any, base: Any) -> str:
    device = base.device.__get__(tensor)
    return "host" if device.type == "cpu" else str(device)


def claim_tensor(walk: Walk, tensor: Any, base: Any, name: Name, weight: float, in_graph: bool = False) -> bool:
    """Says whether the tensor is in the pool being counted."""
    if pool_of(tensor, base) != walk.pool:
        return False
    try:
        storage = base.untyped_storage(tensor)
        walk.storages.claim(storage.data_ptr(), storage.nbytes(), name, weight, in_graph)
    except RuntimeError:
        # Sparse tensors and wrapper subclasses have no storage of their own.
        return False
    return True


def _tensor(walk: Walk, tensor: Any, base: Any, name: Name, weight: float, most: int) -> bool:
    if claim_tensor(walk, tensor, base, name, weight):
        name.add("tensors", weight)
    if walk.on_host:
        name.bytes += weight * TENSOR_BYTES
    if base.requires_grad.__get__(tensor):
        if (node := base.grad_fn.__get__(tensor)) is not None:
            walk.graphs.add(node, base, name, weight)
        elif (gradient := base.grad.__get__(tensor)) is not None:
            claim_tensor(walk, gradient, base, name, weight)
    return False


def _array(walk: Walk, array: Any, base: Any, name: Name, weight: float, most: int) -> bool:
    if walk.on_host:
        name.bytes += weight * ARRAY_BYTES
    owner = base.base.__get__(array)
    if owner is not None:
        walk.add(owner, name, "", weight, most)
    # A view's memory is its owner's, and a mapped file's is the kernel's to reclaim.
    is_foreign = class_name(type(owner)) == "PyCapsule"
    if walk.on_host and (owner is None or is_foreign):
        address = base.__array_interface__.__get__(array)["data"][0]
        walk.storages.claim(address, base.nbytes.__get__(array), name, weight)
    if base.dtype.__get__(array).kind == "O" and (length := base.size.__get__(array)):
        flat = base.flat.__get__(array)
        indices = range(0, length, length // most + 1)
        for index in indices:
            walk.add(flat[index], name, "[*]", weight * length / len(indices), 8)
    return False


def claim_exported(walk: Walk, value: Any, name: Name, weight: float) -> bool:
    """Says whether objects of this class have a buffer at all."""
    try:
        with memoryview(value) as view:
            name.bytes += weight * view.nbytes
    except (BufferError, NotImplementedError, TypeError, ValueError):
        return False
    return True


def _image(walk: Walk, image: Any, base: Any, name: Name, weight: float, most: int) -> bool:
    """Pillow keeps one, two or four bytes a pixel."""
    if walk.on_host:
        (width, height), mode = image.size, image.mode
        name.bytes += weight * width * height * (1 if mode in ("1", "L", "P") else 2 if mode.startswith("I;16") else 4)
    return True


def _arrow(walk: Walk, data: Any, base: Any, name: Name, weight: float, most: int) -> bool:
    if walk.on_host:
        name.bytes += weight * base.get_total_buffer_size(data)
    return True


HANDLERS = {
    "torch._C.TensorBase": _tensor,
    "torch._C._TensorBase": _tensor,
    "numpy.ndarray": _array,
    "builtins.ImagingCore": _image,
    **{f"pyarrow.lib.{kind}": _arrow for kind in ("Array", "ChunkedArray", "RecordBatch", "Table")},
}
