"""How to make a value like one that the job has made, without keeping its tensors on the device.

Pickle does the copying, so that each class is rebuilt in its own way. Tensors, and integers if they are asked for,
are taken out of the pickle, and their sizes can be changed.
"""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Callable, Sequence
from itertools import accumulate
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch

from . import gradients, host_pages, native, values
from .arguments import NotReplayable

# A larger tensor on the host is shared between copies, and counted as if it were not.
MAX_COPIED_BYTES = 1 << 20
MAX_COPIED_INDEX_BYTES = 8 << 20
SHARED_KINDS = (type, FunctionType, BuiltinFunctionType, MethodType, torch.nn.Module, torch.device, torch.dtype)


class _Slot:
    """One value that the pickle lacks. `numbers` are those that give its size."""

    numbers: Sequence[int] = ()
    form: Any = None

    def make(self, numbers: Sequence[int], given: dict[int, Any], storages: dict[int, Any]) -> Any:
        raise NotImplementedError


class _Same(_Slot):
    def __init__(self, value: Any) -> None:
        self.value, self.form = value, id(value)

    def make(self, numbers: Sequence[int], given: dict[int, Any], storages: dict[int, Any]) -> Any:
        is_counted = type(self.value).__name__ == "ndarray"
        if is_counted:
            host_pages.count_while_alive(view := self.value.view(), view.nbytes)
        return view if is_counted else self.value


class _Given(_Slot):
    def __init__(self, index: int) -> None:
        self.index = self.form = index

    def make(self, numbers: Sequence[int], given: dict[int, Any], storages: dict[int, Any]) -> Any:
        return given[self.index]


class _Integer(_Slot):
    def __init__(self, value: int) -> None:
        self.numbers = (value,)

    def make(self, numbers: Sequence[int], given: dict[int, Any], storages: dict[int, Any]) -> Any:
        return numbers[0]


def _repeated(source: Any, shape: Sequence[int]) -> Any:
    if source.shape == tuple(shape):
        return source
    count = torch.Size(shape).numel()
    flat = source.flatten() if source.numel() else source.new_zeros(1)
    return flat.repeat(-(-count // len(flat)))[:count].view(shape)


class _OnHost(_Slot):
    def __init__(self, tensor: Any, keeps_large: bool) -> None:
        self.numbers, self.dtype, self.needs_grad = tuple(tensor.shape), tensor.dtype, tensor.requires_grad
        self.form = self.dtype, self.needs_grad, tensor.dim()
        self.is_copied = tensor.nbytes <= (MAX_COPIED_BYTES if tensor.is_floating_point() else MAX_COPIED_INDEX_BYTES)
        self.kept = tensor.detach().clone() if self.is_copied else tensor.detach() if keeps_large else None

    def make(self, numbers: Sequence[int], given: dict[int, Any], storages: dict[int, Any]) -> Any:
        if self.kept is None:
            return torch.zeros(numbers, dtype=self.dtype, device=values.CPU)
        if self.is_copied:
            return _repeated(self.kept, numbers).clone()
        host_pages.count_while_alive(shared := self.kept.detach(), shared.nbytes)
        return shared


class _OnDevice(_Slot):
    def __init__(self, tensor: Any, storage: int, is_view: bool) -> None:
        """`storage` tells which tensors share one."""
        self.dtype, self.device, self.needs_grad = tensor.dtype, tensor.device, tensor.requires_grad
        # The tensor, its base and the storage's Python object each hold the storage. Any other holder is the graph.
        others = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 2 - (tensor._base is not None)
        self.is_saved = self.needs_grad and others > 0
        self.storage, self.is_view, self.numbers = storage, is_view, tuple(tensor.shape)
        order = tuple(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim)))
        self.order = None if tensor.is_contiguous() else order
        if is_view:
            self.numbers += (*tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes())
        self.form = self.dtype, self.device, self.needs_grad, tensor.dim(), storage, is_view, self.order
        self.state = values.UNKNOWN if tensor.is_floating_point() else values.state(tensor)
        self.kept = values.on_host(tensor).clone() if self.state != values.UNKNOWN and tensor.numel() else None

    def make(self, numbers: Sequence[int], given: dict[int, Any], storages: dict[int, Any]) -> Any:
        if self.is_view:
            dims = len(numbers) // 2 - 1
            if self.storage not in storages:
                storages[self.storage] = torch.empty(numbers[-1], dtype=torch.uint8, device=self.device)
            tensor = torch.empty(0, dtype=self.dtype, device=self.device)
            tensor.set_(storages[self.storage].untyped_storage(), numbers[-2], numbers[:dims], numbers[dims:-2])
        elif self.order is None:
            tensor = torch.empty(numbers, dtype=self.dtype, device=self.device)
        else:
            tensor = torch.empty_permuted(numbers, self.order, dtype=self.dtype, device=self.device)
        storages.setdefault(self.storage, tensor)
        if self.kept is not None and values.can_keep(tensor, tensor.nbytes) and 0 not in tensor.stride():
            values.write(tensor, _repeated(self.kept, tensor.shape), self.state)
        return tensor


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, slot_for: Callable[[Any], _Slot | None]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.slot_for = slot_for
        self.slots: list[_Slot] = []
        # The objects are kept so that no other can take their ids.
        self.places: dict[int, tuple[int, Any]] = {}
        self.taken: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if id(value) not in self.places or type(value) is int:
            if (slot := self.slot_for(value)) is None:
                return None
            self.places[id(value)] = len(self.slots), value
            self.slots.append(slot)
            self.taken.append(value)
        return self.places[id(value)][0]


class _Unpickler(pickle.Unpickler):
    made: list[Any]

    def persistent_load(self, place: int) -> Any:
        return self.made[place]


class Template:
    def __init__(self, value: Any, given: Sequence[Any] | None = None, first_serial: int = 0) -> None:
        """For a call's result, `given` are its arguments' objects and `first_serial` is where its own blocks start."""
        places = {id(it): index for index, it in enumerate(given or ()) if it is not None}
        storages: dict[int, int] = {}
        self.bytes = self.elements = 0
        self.has_true_indices = False

        def slot_for(value: Any) -> _Slot | None:
            kind = type(value)
            if id(value) in places:
                return _Given(places[id(value)])
            if kind is int:
                return None if given is None else _Integer(value)
            if isinstance(value, torch.Tensor):
                return self._tensor_slot(value, storages, first_serial, given is None)
            is_large_array = kind.__name__ == "ndarray" and value.nbytes > MAX_COPIED_BYTES
            return _Same(value) if isinstance(value, SHARED_KINDS) or is_large_array else None

        pickler = _Pickler(file := io.BytesIO(), slot_for)
        try:
            with torch._C.DisableTorchFunction():
                pickler.dump(value)
                # Some classes can be pickled but not rebuilt, which must show now and not in the job.
                self.pickled = file.getvalue()
                self.assemble(pickler.taken)
                results = values.tensors_in(pickler.taken)
                nodes = gradients.nodes_between(results, values.tensors_in(given or ()))
                # Autograd numbers its nodes as it makes them.
                self.nodes, self.oldest_node = len(nodes), min((it._sequence_nr() for it in nodes), default=math.inf)
        except NotReplayable:
            raise
        except Exception as error:
            raise NotReplayable(f"its result can't be copied ({type(error).__name__})") from None
        finally:
            pickler.places.clear()
            pickler.taken.clear()
            pickler.clear_memo()
        self.slots = pickler.slots
        self.numbers = tuple(number for slot in self.slots for number in slot.numbers)
        self.form = self.pickled, tuple((type(it), it.form) for it in self.slots)
        self.with_grad = [at for at, it in enumerate(self.slots) if getattr(it, "needs_grad", False)]
        self.saved = [at for at, it in enumerate(self.slots) if getattr(it, "is_saved", False)]
        ends = list(accumulate(len(it.numbers) for it in self.slots))
        self._spans = [slice(end - len(it.numbers), end) for it, end in zip(self.slots, ends, strict=True)]

    def _tensor_slot(self, tensor: Any, storages: dict[int, int], first_serial: int, is_batch: bool) -> _Slot:
        if type(tensor) is torch.nn.Parameter:
            return _Same(tensor)
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
            raise NotReplayable("its result is not a plain tensor")
        self.elements += tensor.numel()
        if not tensor.is_cuda:
            return _OnHost(tensor, is_batch)
        storage = tensor.untyped_storage()
        if tensor.numel() and native.serial_of(storage.data_ptr()) <= first_serial:
            raise NotReplayable("its result is a view of an older tensor")
        self.has_true_indices |= not tensor.is_floating_point() and values.state(tensor) == values.TRUE
        is_first = storage.data_ptr() not in storages
        self.bytes += storage.nbytes() * is_first
        number = storages.setdefault(storage.data_ptr(), len(storages))
        return _OnDevice(tensor, number, not is_first or tensor.nbytes != storage.nbytes())

    def needed_of(self, given: Sequence[Any]) -> dict[int, Any]:
        return {it.index: given[it.index] for it in self.slots if type(it) is _Given}

    def make_parts(self, numbers: Sequence[int], given: dict[int, Any]) -> list[Any]:
        storages: dict[int, Any] = {}
        return [it.make(numbers[span], given, storages) for it, span in zip(self.slots, self._spans, strict=True)]

    def assemble(self, parts: list[Any]) -> Any:
        unpickler = _Unpickler(io.BytesIO(self.pickled))
        unpickler.made = parts
        return unpickler.load()

    def make(self) -> Any:
        return self.assemble(self.make_parts(self.numbers, {}))
