"""Standing between PyTorch's dispatcher and its kernels.

A dispatch mode would be simpler, but under one PyTorch avoids in-place updates and `torch.compile` gives up, and both
change the memory. Every operation passes the `BackendSelect` key, below autograd and tensor subclasses.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from . import compilers, findings, host_tensors, kernel_filter, lifetimes, operations, sparse, values
from .kernel_filter import ALWAYS, IF_ALL_KNOWN, IF_ANY_KNOWN, IF_KNOWN_OR_ON_HOST, IF_MASK_OR_ALL_KNOWN, IF_SMALL

_C: Any = torch._C
_KEY, _CUDA, _CPU = _C.DispatchKey.BackendSelect, _C.DispatchKey.CUDA.value, _C.DispatchKey.CPU
# The copy has one kernel for all devices, so it is not listed under CUDA.
COPY = "aten::copy_"
# These operations change no values.
LEFT_ALONE: tuple[str, ...] = (
    *("aten::set_", "aten::resize_", "aten::record_stream", "aten::is_", "aten::_assert", "aten::_has_"),
)
# PyTorch can't hand Python a number that it has wrapped on the device. `2 ** x` calls the first with one, and the
# others would call further operations with one.
LEFT_ALONE += ("aten::pow.Tensor_Tensor_out",)
WRAP_A_NUMBER = ("aten::isin.Scalar_Tensor", "aten::searchsorted.Scalar", "aten::bucketize.Scalar")
NAMESPACES = ("aten::", "torchvision::")
SIZED_BY_VALUES = ("aten::nonzero", "aten::unique_", "aten::_unique", "aten::bincount", "torchvision::nms")
NEED_A_LIBRARY = (
    *("aten::_fft_", "aten::linalg_", "aten::_linalg_", "aten::cholesky", "aten::_cholesky"),
    *("aten::geqrf", "aten::ormqr", "aten::triangular_solve"),
)
NEED_NONE = ("aten::linalg_vector_norm", "aten::linalg_cross", "aten::linalg__powsum")
FILLING = ("aten::fill_", "aten::zero_")
OVERWRITING = (*FILLING, *(f"aten::{it}_" for it in ("normal", "uniform", "random", "exponential", "bernoulli")))
# Operations that say something of their results though their inputs are unknown, by name or by overload.
SPECIAL: dict[str, Callable[..., Any]] = {
    "aten::_local_scalar_dense": operations.run_item,
    "aten::equal": operations.run_equal,
    "aten::all": operations.run_all,
    "aten::isnan": operations.run_unchanged,
    "aten::_amp_update_scale_": operations.run_unchanged,
    "aten::_amp_foreach_non_finite_check_and_unscale_": operations.run_unchanged,
    **{f"aten::{it}.{kind}": operations.run_comparing for it in ("eq", "ne") for kind in ("Tensor", "Scalar")},
    **{f"aten::{it}": operations.run_choosing for it in ("topk", "sort.stable", "argmax", "argmin", "multinomial")},
    **{f"aten::{it}.dim": operations.run_choosing for it in ("max", "min")},
    **dict.fromkeys(WRAP_A_NUMBER, operations.run_sized_by_values),
}

_libraries: dict[str, Any] = {}
_registered: set[str] = set()


class Operation:
    def __init__(self, full_name: str) -> None:
        self.name, _, self.overload = full_name.partition(".")
        self.handle = _C._dispatch_find_schema_or_throw(self.name, self.overload)
        schema = self.handle.schema()
        arguments = list(enumerate(schema.arguments))
        written = [(index, it) for index, it in arguments if it.alias_info is not None and it.alias_info.is_write]
        self.changed_arguments = [index for index, it in written if not it.kwarg_only]
        self.out_arguments = [it.name for _, it in written if it.kwarg_only]
        self.is_view = not written and any(it.alias_info is not None for it in schema.returns)
        self.may_be_skipped = self.name.endswith("_") or full_name == "aten::cat"
        self.overwrites, self.fills = self.name in OVERWRITING, self.name in FILLING
        self.is_sized_by_values = (
            self.name.startswith(SIZED_BY_VALUES) and "static" not in self.name and "out" not in self.overload
        )
        self.run: Callable[..., Any] = operations.run
        # The filter does not look into lists.
        types = [str(it.type) for _, it in arguments]
        self.has_lists = any(it.startswith("List[") and "Tensor" in it for it in types)
        self.rule = IF_ANY_KNOWN if written else IF_ALL_KNOWN
        if self.name == COPY:
            self.run, self.rule = operations.run_copy, IF_KNOWN_OR_ON_HOST
        elif full_name == "aten::sum.dim_IntList":
            self.run, self.rule = operations.run_counting, IF_MASK_OR_ALL_KNOWN
        elif full_name in SPECIAL or self.is_sized_by_values:
            self.run, self.rule = SPECIAL.get(full_name, operations.run_sized_by_values), ALWAYS
        elif self.name.startswith(NEED_A_LIBRARY) and self.name not in NEED_NONE:
            self.run, self.rule = operations.run_without_library, ALWAYS
        elif self.has_lists or any(types[index] != "Tensor" for index, _ in written):
            self.rule = ALWAYS
        elif self.overwrites or (self.out_arguments and sum("Tensor" in it for it in types) == len(written)):
            self.rule = IF_SMALL

    @cached_property
    def argument_names(self) -> list[str]:
        return [it.name for it in self.handle.schema().arguments]

    @cached_property
    def takes_generator(self) -> bool:
        return any(it.name == "generator" and it.kwarg_only for it in self.handle.schema().arguments)

    @cached_property
    def writes_every_element(self) -> bool:
        return self.overwrites or self.name == COPY or torch.Tag.pointwise in self.on_host.tags

    @cached_property
    def tensor_arguments(self) -> list[int]:
        arguments = enumerate(self.handle.schema().arguments)
        return [index for index, it in arguments if str(it.type) == "Tensor" and not it.kwarg_only]

    @cached_property
    def on_host(self) -> Any:
        namespace, _, name = self.name.partition("::")
        return getattr(getattr(getattr(torch.ops, namespace), name), self.overload or "default")

    def with_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A number that stood for a tensor comes as a number, and must go back as a tensor that promotes alike."""
        for index in self.tensor_arguments:
            if type(number := args[index]) in (int, float, bool, complex):
                other = next((it for it in args if isinstance(it, torch.Tensor) and it.dtype is not torch.bool), None)
                dtype = {int: torch.int64, float: torch.float64, bool: torch.bool}.get(type(number), torch.complex128)
                if other is None or other.dim() == 0 or (type(number) is float and not other.is_floating_point()):
                    dtype = torch.result_type(args[0] if other is None else other, number)
                args = (*args[:index], torch.full((), number, dtype=dtype, device="cpu"), *args[index + 1 :])
        return args

    def dispatch(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        # No mode, such as `torch.device`, is to see what is done here.
        with _C.DisableTorchFunction():
            redispatch, keys = self.handle.redispatch_boxed, keys.remove(_KEY)
            args, backend = self.with_tensors(args), keys.highestPriorityTypeId()
            if backend.value == _CUDA:
                result = self._run_on_device(lambda: redispatch(keys, *args, **kwargs), args, kwargs)
                if self.has_lists:
                    lifetimes.note_uses(values.tensors_in(args))
                return result
            if "CUDA" in backend.name:
                lifetimes.note_uses(values.tensors_in(args))
            if "Sparse" in backend.name and "CUDA" in backend.name:
                if self.name == sparse.COALESCE:
                    with findings.own_work("coalescing a sparse tensor"):
                        return sparse.coalesce(args[0])
                findings.tell_once({"not_covered": "the sizes of sparse tensors, which follow from values"})
            skipped = host_tensors.skip(self, args) if backend == _CPU and self.may_be_skipped else None
            return redispatch(keys, *args, **kwargs) if skipped is None else skipped

    def _run_on_device(self, call: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        try:
            return self.run(self, call, args, kwargs)
        except Exception as error:
            trace = error.__traceback__
            while trace is not None and trace.tb_frame.f_code is not call.__code__:
                trace = trace.tb_next
            if trace is None and not isinstance(error, (torch.OutOfMemoryError, RecursionError)):
                findings.tell_fault(f"working out the values of {self.name}", error)
            raise


def _register(name: str) -> None:
    _registered.add(name)
    if _C._dispatch_has_kernel_for_dispatch_key(name, "BackendSelect") or (operation := Operation(name)).is_view:
        return
    namespace = name.partition("::")[0]
    if namespace not in _libraries:
        _libraries[namespace] = _C._dispatch_library("IMPL", namespace, "", __file__, sys._getframe().f_lineno)
    _libraries[namespace].impl(name, "BackendSelect", compilers.untraced(operation.dispatch), True)
    entry = kernel_filter.add(operation.handle, operation.rule, on_host=operation.may_be_skipped)
    lifetimes.operations[entry] = operation.name


def install(*_: object) -> None:
    """For every kernel that is known by now. Call it again after a library has added some."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in (COPY, sparse.COALESCE, *_C._dispatch_get_registrations_for_dispatch_key("CUDA")):
            if name.startswith(NAMESPACES) and not name.startswith(LEFT_ALONE) and name not in _registered:
                _register(name)
