"""Turning the reader's blocks of memory into tensors, without copying them."""

import os
from importlib import import_module
from typing import Any

from memwarden._native import Block

Shape = tuple[int, ...]

# The format's dtypes under the names that PyTorch gives them. NumPy uses the same for those that it has.
_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_TARGETS = ("F16", "BF16", "F32", "F64")
# DLPack's codes for the dtypes that every version of PyTorch accepts. Others are passed as integers of equal width.
_INTEGER = 0
_CARRIERS = {"uint8": 1, "float16": 2, "float32": 2, "float64": 2, "bfloat16": 4}


class Framework:
    """PyTorch or NumPy, imported now, and the dtypes that the installed version has."""

    def __init__(self, name: str) -> None:
        if name not in ("pt", "torch", "pytorch", "np", "numpy"):
            raise ValueError(f"framework must be 'pt' or 'np', got {name!r}")
        self.is_torch = name not in ("np", "numpy")
        self.module: Any = import_module("torch" if self.is_torch else "numpy")
        # NumPy 1 warns when asked for `bool`.
        names = _NAMES if self.is_torch else {**_NAMES, "BOOL": "bool_"}
        self.dtypes = {code: getattr(self.module, name) for code, name in names.items() if hasattr(self.module, name)}
        self._carriers = {self.dtypes[code]: _CARRIERS.get(_NAMES[code], _INTEGER) for code in self.dtypes}

    def target(self, dtype: object) -> str:
        """The format's name for a dtype to convert to, given as either framework's object or by name."""
        spelled = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.").lower()
        targets = [code for code in _TARGETS if code in self.dtypes]
        for code in targets:
            if spelled in (_NAMES[code], code.lower(), code.lower().replace("f", "fp", code[0] == "F")):
                return code
        choices = ", ".join(_NAMES[code] for code in targets)
        raise ValueError(f"dtype must be one of {choices}, got {dtype!r}; use `quantize` to convert to other types")

    def require(self, code: str, name: str, path: str | os.PathLike[str]) -> None:
        """Refuses a tensor whose dtype this framework lacks."""
        if code not in self.dtypes:
            way = "convert it with `dtype`" if code.startswith(("BF", "F8")) else "leave it out"
            lacks = f"{self.module.__name__} {self.module.__version__} lacks"
            raise ValueError(f"{os.fspath(path)}: tensor {name!r} is {code}, a dtype that {lacks}: {way}")

    def shape(self, code: str, shape: Shape, name: str, path: str | os.PathLike[str]) -> Shape:
        """The framework's shape for a header's: PyTorch counts F4 values in pairs."""
        if code != "F4":
            return shape
        if not shape or shape[-1] % 2:
            raise ValueError(
                f"{os.fspath(path)}: tensor {name!r} is F4 {list(shape)}, but torch needs an even last dimension"
            )
        return (*shape[:-1], shape[-1] // 2)

    def wrap(self, block: Block, dtype: Any, shape: Shape) -> Any:
        """A tensor that keeps `block` alive for as long as it, or any view of it, lives."""
        if not self.is_torch:
            return self.module.asarray(block).view(dtype).reshape(shape)
        if 0 in shape:
            return self.module.empty(shape, dtype=dtype, device="cpu")
        tensor = self.module.from_dlpack(block.capsule(self._carriers.get(dtype, _INTEGER), dtype.itemsize * 8, shape))
        return tensor if tensor.dtype is dtype else tensor.view(dtype)
