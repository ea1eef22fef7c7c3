"""Hooks for native code that bypasses PyTorch: calls through `ctypes`, and kernels that need a compiler."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import torch

from ..core.hooks import REHEARSAL, Hook
from ..core.patching import around
from . import compilers, labels, native, values

# The preloaded stand-in overrides these libraries, but a look-up through a library's own handle would bypass it.
REPLACED_LIBRARIES = ("libcudart", "libnccl", "libcublas")
# The runtime's functions that take only numbers, with the types of their results.
SIMPLE_CALLS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("cudaSetDevice", "cudaDeviceSynchronize", "cudaGetLastError"), ()),
    **dict.fromkeys(("cudaGetDevice", "cudaGetDeviceCount", "cudaDeviceGetAttribute"), (ctypes.c_int,)),
    "cudaDriverGetVersion": (ctypes.c_int,),
    "cudaMemGetInfo": (ctypes.c_size_t, ctypes.c_size_t),
}


class NoKernels:
    """Stands for a module or a kernel that would be compiled, and that writes only to the tensors that it is given."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _launch

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        _launch(*args, **kwargs)


def _launch(*args: Any, **kwargs: Any) -> list[int]:
    for tensor in values.tensors_in((*args, *kwargs.values())):
        if tensor.is_cuda and tensor.layout is torch.strided and native.value_of(tensor.data_ptr()) == values.FILLED:
            values.forget(tensor)
    native.launch()
    # An attention's plan is a list of numbers that only the kernels read.
    return []


def _skip_flashinfer(module: Any) -> None:
    for kind in (module.JitSpec, *module.JitSpec.__subclasses__()):
        if "build_and_load" in vars(kind):
            around(kind, "build_and_load")(lambda *_, **__: NoKernels())


def _skip_triton(module: Any) -> None:
    """An engine has dozens of kernels of its own, and compiling them would take most of its start."""

    @around(module.JITFunction, "run")
    @compilers.unless_compiled
    def _(run: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if labels.Now.is_in_engine and not kwargs.get("warmup"):
            return NoKernels()(*args, **kwargs)
        return run(kernel, *args, **kwargs)


def _skip_cute(module: Any) -> None:
    around(module.CompileCallable, "__call__")(lambda *_, **__: NoKernels())


def _skip_deepspeed(module: Any) -> None:
    """Skips building DeepSpeed's optimizers, which work in place. Its other operations allocate, so they are built."""

    # Without a toolkit, earlier versions fail as they are imported.
    built_with = tuple(map(int, str(torch.version.cuda).split(".")[:2]))
    around(module, "installed_cuda_version")(lambda *_, **__: built_with)

    @around(module.OpBuilder, "jit_load")
    def _(load: Any, builder: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_optimizer = builder.name.endswith(("_adam", "_adagrad", "_lion"))
        return NoKernels() if is_optimizer else load(builder, *args, **kwargs)


def _patch_bindings(module: Any) -> None:
    """NVIDIA's Python bindings have a runtime built in, which can't start on the stand-in."""
    for name, kinds in SIMPLE_CALLS.items():

        def call(_: Any, *numbers: int, name: str = name, kinds: tuple[Any, ...] = kinds) -> tuple[Any, ...]:
            results = [kind() for kind in kinds]
            status = native.library[name](*map(ctypes.byref, results), *map(int, numbers))
            return module.cudaError_t(status), *(it.value for it in results)

        around(module, name)(call)


def install() -> None:
    @around(ctypes.CDLL, "__getitem__")
    def _(find: Any, library: Any, name: Any) -> Any:
        if os.path.basename(str(library._name)).startswith(REPLACED_LIBRARIES):
            try:
                return library._FuncPtr((name, native.library))
            except AttributeError:
                pass  # The stand-in lacks this function, since the real one needs no device.
        return find(library, name)


HOOKS = (
    Hook(REHEARSAL, "cuda.bindings.runtime", _patch_bindings),
    Hook(REHEARSAL, "cutlass.base_dsl.compiler", _skip_cute),
    Hook(REHEARSAL, "triton.runtime.jit", _skip_triton),
    Hook(REHEARSAL, "flashinfer.jit.core", _skip_flashinfer),
    *(Hook(REHEARSAL, f"{it}op_builder.builder", _skip_deepspeed) for it in ("deepspeed.ops.", "")),
)
