"""Iterators that only a running loop refers to, as in `for row in pool.map(...)`. No variable leads to them."""

from __future__ import annotations

import itertools
import types
from typing import Any

from .. import PACKAGE
from ..core.listing import tracked_objects
from . import garbage
from .walk import Walk

# If there are more iterators than this, most are items of a sampled collection, and have been counted with it.
MAX_ITERATORS = 64
_KINDS = frozenset(map(id, (types.GeneratorType, itertools.cycle)))


def add_unnamed(walk: Walk, sample_size: int) -> None:
    """Counts the iterators that have no name. Call it last, after everything with a name has been seen."""
    if not garbage.can_list_all(walk.budget):
        return
    found = [it for it in tracked_objects() if id(type(it)) in _KINDS]
    for iterator in found if len(found) <= MAX_ITERATORS else ():
        scope, label = _name(iterator)
        if not scope.startswith(PACKAGE):
            walk.add_variables(scope, [(f"<{label}>", iterator)], sample_size)


def _name(iterator: Any) -> tuple[str, str]:
    if type(iterator) is not types.GeneratorType:
        return "itertools", "cycle"
    frame = iterator.gi_frame
    module = None if frame is None else dict.get(frame.f_globals, "__name__")
    return module if type(module) is str else "", iterator.gi_code.co_name.strip("<>")
