"""The stand-in's own functions for a rehearsal, which `crates/standin/src/rehearsal` defines."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_double, c_int, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

from . import findings

# Indices of `shared`.
PHASE, MODULE, SERIAL, LEVEL, PEAK, CALL, STEP = range(7)
PHASE_COUNT = 8

AddBlocks = ctypes.CFUNCTYPE(None, c_uint8, c_uint32, c_uint8, c_bool, c_uint64, c_uint64)
OnBlocks = ctypes.CFUNCTYPE(None, c_size_t)
PendingCall = ctypes.CFUNCTYPE(c_int, c_void_p)


class Figures(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("card", "level", "peak", "peak_reserved", "peak_serial", "peak_phase")),
        ("whole_peak", c_uint64),
        ("held_at_peak", c_uint64),
        ("phase_peaks", c_uint64 * PHASE_COUNT),
    )


# None of these functions blocks, so they are called without releasing the GIL.
library: Any = ctypes.PyDLL("libcuda.so.1") if findings.has_gpu else None


def _function(name: str, result: Any, *arguments: Any, without_gpu: int = 0) -> Callable[..., Any]:
    if library is None:
        return lambda *_: without_gpu
    function = getattr(library, f"memwarden_{name}")
    function.restype, function.argtypes = result, arguments
    return function  # type: ignore[no-any-return]


_start = _function("start", None, c_void_p, PendingCall)
_figures = _function("figures", c_bool, c_size_t, ctypes.POINTER(Figures))
_shared = _function("shared", c_void_p)
blocks_at_peak = _function("peak", None, c_size_t, c_uint64, c_uint64, AddBlocks)
name_block = _function("name", None, c_size_t, c_uint8, c_uint32)
serial_of = _function("serial", c_uint64, c_size_t)
surviving_bytes = _function("surviving", c_uint64, c_uint64, c_uint64)
value_of = _function("value", c_uint8, c_size_t)
set_value = _function("set_value", None, c_size_t, c_uint8)
set_layout = _function("set_layout", None, c_void_p, c_size_t)
add_filter = _function("filter", None, c_size_t, c_uint8, c_bool)
begin_run = _function("begin_run", c_uint64)
end_run = _function("end_run", None, c_uint64)
close_run = _function("close_run", None, c_uint64)
forget_run = _function("forget_run", None, c_uint64)
may_replay = _function("replay", c_bool, c_uint64, c_double, without_gpu=True)
hold = _function("hold", c_uint64, c_uint64, c_double)
_next_pinned = _function("next_pinned", c_bool, ctypes.POINTER(c_size_t))
launch = _function("launch", c_int)
allow_for = _function("allow_for", None, c_uint64)
release = _function("release", None, c_uint64)
_keep_lifetimes = _function("keep_lifetimes", None, OnBlocks)
awaits_site = _function("awaits_site", c_bool)
place = _function("place", None, c_uint32)
use = _function("use", None, c_size_t)
use_again = _function("use_again", None, c_uint64)
set_holder = _function("set_holder", None, c_size_t, c_uint32)

_words = c_uint64 * 7
shared: Any = memoryview(_words.from_address(_shared()) if library else _words()).cast("B").cast("Q")
_callbacks: list[Any] = []


def start(on_peak: Callable[[Any], int]) -> None:
    """The main thread calls `on_peak` soon after each new peak, and after each change to pinned memory."""
    _callbacks.append(PendingCall(on_peak))
    _start(ctypes.cast(ctypes.pythonapi.Py_AddPendingCall, c_void_p), _callbacks[-1])


def keep_lifetimes(on_blocks: Callable[[int], None]) -> None:
    """`on_blocks` is called after an operation that has made blocks, with its entry in the dispatcher."""
    _callbacks.append(OnBlocks(on_blocks))
    _keep_lifetimes(_callbacks[-1])


def pinned_changes() -> Iterator[tuple[int, int]]:
    """The address and size of each large pinned block since the last call. A freed block has no size."""
    while _next_pinned(change := (c_size_t * 2)()):
        yield change[0], change[1]


def devices() -> Iterator[tuple[int, Figures]]:
    """Yields PyTorch's index and the figures of each device on which something has been allocated."""
    index = 0
    while _figures(index, figures := Figures()):
        if figures.peak:
            yield index, figures
        index += 1
