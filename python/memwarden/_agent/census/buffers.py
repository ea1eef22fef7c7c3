"""Objects whose memory lies outside Python's heap: tensors, arrays, images and Arrow data."""

from __future__ import annotations

import sys
from typing import Any, Protocol

from ..core import link
from .graphs import Graphs
from .names import Name, class_name
from .roots import is_user_class
from .storages import Storages

# A tensor's Python object, its C++ object and its storage's, which matter when scalars are kept by the million.
TENSOR_BYTES = 480
# An array's Python object, with its shape and strides.
ARRAY_BYTES = 128
# The items of an object array are already a sample, so each gets a small one of its own.
OBJECT_ARRAY_ITEM_SAMPLE = 8
# If only one view keeps an array alive, the references are the view, our variable and `getrefcount`'s argument.
SOLE_VIEW_REFERENCES = 3


class Walk(Protocol):
    """What a handler needs of the walk."""

    on_host: bool
    storages: Storages
    graphs: Graphs

    def add(self, value: Any, parent: Name, label: str, weight: float, sample_size: int) -> None: ...


def _tensor(walk: Walk, tensor: Any, base: Any, name: Name, weight: float, sample_size: int) -> bool:
    if walk.storages.claim_tensor(tensor, base, name, weight):
        name.add("tensors", weight)
    if walk.on_host:
        name.bytes += weight * TENSOR_BYTES
    if base.requires_grad.__get__(tensor):
        node = base.grad_fn.__get__(tensor)
        # A view that was made under `no_grad` has no graph of its own, but keeps the graph of its base tensor alive.
        if node is None and (viewed := base._base.__get__(tensor)) is not None:
            node = base.grad_fn.__get__(viewed)
        if node is not None:
            walk.graphs.add(node, base, name, weight)
        elif (gradient := base.grad.__get__(tensor)) is not None:
            if walk.storages.claim_tensor(gradient, base, name, weight):
                name.add("gradient_bytes", weight * base.numel(gradient) * base.element_size(gradient))
            if (node := base.grad_fn.__get__(gradient)) is not None:
                walk.graphs.add(node, base, name, weight)
                name.add("gradient_graphs", weight)
                # Parameters don't count, since each `zero_grad` breaks a parameter's cycle.
                walk.graphs.has_cyclic_gradient |= class_name(type(tensor)) == "Tensor"
    return False


def _array(walk: Walk, array: Any, base: Any, name: Name, weight: float, sample_size: int) -> bool:
    if walk.on_host:
        name.bytes += weight * ARRAY_BYTES
    owner = base.base.__get__(array)
    if owner is not None:
        if walk.on_host and type(owner) is base and sys.getrefcount(owner) <= SOLE_VIEW_REFERENCES:
            name.add("unviewed_bytes", weight * max(0, owner.nbytes - base.nbytes.__get__(array)))
        walk.add(owner, name, "", weight, sample_size)
    # A view's memory is counted in its owner. A mapped file is not counted, since the kernel can reclaim its pages.
    is_foreign = class_name(type(owner)) == "PyCapsule"
    if walk.on_host and (owner is None or is_foreign):
        address = base.__array_interface__.__get__(array)["data"][0]
        rows = (base.shape.__get__(array) or (0,))[0] if owner is None else 0
        walk.storages.claim(address, base.nbytes.__get__(array), name, weight, rows=rows)
    if base.dtype.__get__(array).kind == "O" and (length := base.size.__get__(array)):
        flat = base.flat.__get__(array)
        name.items += weight * length
        indices = range(0, length, length // sample_size + 1)
        for index in indices:
            walk.add(flat[index], name, "[*]", weight * length / len(indices), OBJECT_ARRAY_ITEM_SAMPLE)
    return False


def claim_exported(walk: Walk, value: Any, name: Name, weight: float) -> bool:
    """Counts the buffer that `value` exports. Returns whether objects of its class export one at all."""
    try:
        with memoryview(value) as view:
            name.bytes += weight * view.nbytes
    except (BufferError, NotImplementedError, TypeError, ValueError) as error:
        link.reraise_if_jobs(error)
        return False
    return True


def _image(walk: Walk, image: Any, base: Any, name: Name, weight: float, sample_size: int) -> bool:
    """Pillow keeps one, two or four bytes a pixel."""
    if walk.on_host:
        (width, height), mode = image.size, image.mode
        name.bytes += weight * width * height * (1 if mode in ("1", "L", "P") else 2 if mode.startswith("I;16") else 4)
    return True


def _arrow(walk: Walk, data: Any, base: Any, name: Name, weight: float, sample_size: int) -> bool:
    """A slice reports all the buffers that it shares, so those count once, by their address and size."""
    arrow = sys.modules["pyarrow.lib"]
    # Even asking for a size may run an extension type's methods.
    is_safe = not any(map(is_user_class, type.__subclasses__(arrow.ExtensionType)))
    if walk.on_host and is_safe and (size := base.get_total_buffer_size(data)):
        try:
            address, shown = _first_arrow_buffer(arrow, data, base), min(size, base.nbytes.__get__(data))
        except (IndexError, NotImplementedError, TypeError, ValueError) as error:
            link.reraise_if_jobs(error)
            address, shown = 0, size
        walk.storages.claim((address or id(data)) + size, size, name, weight, shown=shown)
    return True


def _first_arrow_buffer(arrow: Any, data: Any, base: Any) -> int:
    if base in (arrow.Table, arrow.RecordBatch):
        data = base.column(data, 0)
    if issubclass(type(data), arrow.ChunkedArray):
        data = arrow.ChunkedArray.chunk(data, 0)
    return next((int(it.address) for it in arrow.Array.buffers(data) if it is not None and it.size), 0)


HANDLERS = {
    "torch._C.TensorBase": _tensor,
    "torch._C._TensorBase": _tensor,
    "numpy.ndarray": _array,
    "builtins.ImagingCore": _image,
    **{f"pyarrow.lib.{kind}": _arrow for kind in ("Array", "ChunkedArray", "RecordBatch", "Table")},
}
