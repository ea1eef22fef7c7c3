"""CUDA graphs: whether one is being captured, and the memory that their private pools keep."""

from __future__ import annotations

import sys
from functools import wraps
from time import monotonic
from types import ModuleType
from typing import Any

from ..core import requests

# A snapshot of the allocator is taken again only after this many times its own cost.
SNAPSHOT_BACKOFF = 100

_captures = 0
# For each device: the reserved bytes and number of captures at the last snapshot, and the idle bytes that it found.
_known: dict[int, tuple[tuple[int, int], int]] = {}
_next_snapshot = 0.0


def install(module: ModuleType) -> None:
    """Holds requests back during a capture, since freeing device memory in any thread would ruin it."""
    begin, end = module.CUDAGraph.capture_begin, module.CUDAGraph.capture_end

    @wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        global _captures
        _captures += 1
        requests.holds.add(id(graph))
        try:
            return begin(graph, *args, **kwargs)
        except BaseException:
            requests.holds.discard(id(graph))
            raise

    @wraps(end)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(graph, *args, **kwargs)
        finally:
            requests.holds.discard(id(graph))

    module.CUDAGraph.capture_begin, module.CUDAGraph.capture_end = capture_begin, capture_end


def idle_bytes(index: int, reserved: int, at_error: bool) -> int:
    """The bytes that private pools keep for their graphs' temporaries. They look like cache, but can't be reused."""
    global _next_snapshot
    state, (known_state, idle) = (reserved, _captures), _known.get(index, ((0, 0), 0))
    if _captures and (at_error or (state != known_state and monotonic() >= _next_snapshot)):
        began = monotonic()
        segments = [it for it in sys.modules["torch.cuda"].memory_snapshot() if it["device"] == index]
        idle = sum(it["total_size"] - it["allocated_size"] for it in segments if any(it.get("segment_pool_id", ())))
        _known[index], _next_snapshot = (state, idle), monotonic() + SNAPSHOT_BACKOFF * (monotonic() - began)
    return min(idle, reserved)
