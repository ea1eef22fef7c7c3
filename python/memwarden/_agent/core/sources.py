"""Whether a file or a class belongs to the user, to a library or to memwarden."""

from __future__ import annotations

import os
import sys
from functools import cache

from .. import DIRECTORY

_STANDARD = os.path.dirname(os.__file__)


def is_ours(file: str) -> bool:
    return file.startswith(DIRECTORY)


def is_installed(file: str) -> bool:
    return "-packages/" in file


def is_library(file: str) -> bool:
    """Whether a file belongs to Python, an installed package or memwarden."""
    is_standard = file.startswith("<frozen") or "/lib/python3" in file or "/lib64/python3" in file
    return is_standard or is_installed(file) or is_ours(file)


@cache
def is_foundation(file: str) -> bool:
    """Whether a file belongs to Python, PyTorch or memwarden."""
    is_standard = file.startswith((_STANDARD, "<frozen")) and not is_installed(file)
    return is_standard or is_ours(file) or "-packages/torch/" in file


def is_users(file: str) -> bool:
    """Whether a file is the user's. A file in a cache is not, since a library generated or downloaded it."""
    return not (is_library(file) or is_foundation(file) or "_cache/" in file or "/.cache/" in file)


def is_engines(file: str) -> bool:
    """Whether a file belongs to an inference engine. Those size their memory before any value is computed."""
    return any(f"-packages/{it}/" in file for it in ("vllm", "sglang"))


def file_of(kind: type) -> str:
    if kind.__module__ in sys.builtin_module_names and kind.__module__ != "__main__":
        return _STANDARD
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or ""


@cache
def has_users_code(kind: type) -> bool:
    return any(is_users(file_of(it)) for it in kind.__mro__)
