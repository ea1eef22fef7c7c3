"""The shapes of a DataLoader's batches, so that a failure on an unusual one can say so."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from itertools import islice
from math import prod
from typing import Any

from ..core import link
from . import steps

# The usual shape is the median of this many.
RECENT = 15
# A later batch is reported if it is this many times the usual size, and this many times the largest so far.
MIN_OF_USUAL, MIN_OF_LARGEST = 1.5, 1.05
# The search for a batch's tensors goes this deep, and looks at this many items of each container.
MAX_DEPTH, MAX_ITEMS = 2, 8

_recent: deque[tuple[int, ...]] = deque(maxlen=RECENT)
_largest = 0
# Set by rescue or by a rehearsal, to get each batch in its own way. It is given PyTorch's `__next__` and the iterator.
source: Callable[[Any, Any], Any] | None = None


def _shape(batch: Any, tensor: type, depth: int) -> tuple[int, ...]:
    """The shape of a batch's largest tensor. Only built-in containers are opened, so none of the job's code runs."""
    kind = type(batch)
    if kind is tensor:
        return () if batch.is_nested else batch.shape
    if depth == MAX_DEPTH:
        return ()
    if issubclass(kind, dict):
        items: Any = dict.values(batch)
    elif issubclass(kind, (list, tuple)):
        items = (list if issubclass(kind, list) else tuple).__iter__(batch)
    elif kind.__name__ in ("BatchEncoding", "BatchFeature"):
        return _shape(vars(batch).get("data"), tensor, depth)
    else:
        return ()
    return max([_shape(item, tensor, depth + 1) for item in islice(items, MAX_ITEMS)], key=prod, default=())


def observe(batch: object) -> None:
    global _largest
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        shape = _shape(batch, torch.Tensor, 0)
    if not shape:
        return
    if (size := prod(shape)) > MIN_OF_LARGEST * _largest:
        _largest, usual = size, sorted(_recent, key=prod)[len(_recent) // 2] if _recent else ()
        if not usual or size >= MIN_OF_USUAL * prod(usual):
            steps.flush()
            step = steps.count.step or steps.count.batches
            link.send({"large_batch": {"step": step, "shape": list(shape), "usual": list(usual)}})
    _recent.append(shape)
