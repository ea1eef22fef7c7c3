"""Importing from the standard library late, when the job's own directories come first on `sys.path`."""

from __future__ import annotations

import gc
import os
import sys

# `importlib.machinery` would add its imports to every interpreter's start.
from _frozen_importlib import BuiltinImporter, module_from_spec
from _frozen_importlib_external import PathFinder
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A search of the heap is repeated only after this many times its own cost.
SEARCH_BACKOFF = 20
_ITERATORS: tuple[type, ...] = (type(iter({})), type(iter({}.values())), type(iter({}.items())), type(reversed({})))
_usual_references, _next_search = sys.getrefcount(sys.modules), 0.0


def may_import() -> bool:
    """False while the job loops over `sys.modules`, since a new entry would end that loop with a RuntimeError."""
    global _next_search
    if sys.getrefcount(sys.modules) <= _usual_references:
        return True
    if (began := monotonic()) < _next_search:
        return False
    if is_looping := any(type(it) in _ITERATORS for it in gc.get_referrers(sys.modules)):
        _next_search = monotonic() + SEARCH_BACKOFF * (monotonic() - began)
    return not is_looping


def _own_directories() -> list[str]:
    root = os.path.dirname(os.__file__)
    return [it for it in sys.path if it == root or os.path.basename(it) == "lib-dynload"]


def refuse_if_shadowed(name: str) -> None:
    """Raises ImportError if importing a standard module would run a file of the job's with the same name."""
    if name in sys.stdlib_module_names and name not in sys.builtin_module_names:
        found, standard = PathFinder.find_spec(name), PathFinder.find_spec(name, _own_directories())
        if found is not None and standard is not None and found.origin != standard.origin:
            raise ImportError(f"the job has a module of its own named {name}")


def load_privately(name: str) -> Any:
    """Loads a native standard module without adding it to `sys.modules`, where the job may want one of its own."""
    spec = BuiltinImporter.find_spec(name) or PathFinder.find_spec(name, _own_directories())
    if spec is None or spec.loader is None:
        raise ImportError(f"this Python has no module named {name}")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
