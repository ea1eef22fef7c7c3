"""Under `--spill`: connecting PyTorch's CUDA allocator to the preloaded library, which serves it from host memory.

The library calls `_ask` and `_tell` on a thread of its own while the allocator is locked, so they must not use PyTorch.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any

from ..core import link
from ..core.frames import MAX_FRAMES, stack
from ..progress import steps
from . import readings
from .oom_handlers import catching_frame

if TYPE_CHECKING:
    from ..core.protocol import Allocator

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)
# What the allocating thread is doing, as the library numbers it.
OTHER, HANDLING_ERRORS, OPTIMIZER_STEP = range(3)
_Figures = ctypes.c_uint64 * 2

_library: Any = ctypes.PyDLL(None)
_callbacks: list[object] = []
_asking_thread: int | None = None
_noted: set[str] = set()


def install() -> None:
    # A launcher may have passed the variables on without the library.
    if not hasattr(_library, "memwarden_spill_devices") or not sys.modules["torch.version"].cuda:
        return
    _callbacks.extend(map(_CALLBACK, (_ask, _tell)))
    for name in ("devices", "device_figures", "between_steps"):
        getattr(_library, f"memwarden_spill_{name}").restype = ctypes.c_bool
    if _library.memwarden_spill_devices(*_callbacks):
        steps.REPORTERS["device_spill"] = _give_back
        readings.add_spill_figures = _add_figures


def _note(text: str) -> None:
    if text not in _noted and link.send({"note": text}):
        _noted.add(text)


def _working_frames() -> list[FrameType]:
    """The asking thread's frame and the main thread's, to which autograd and DataParallel pass their errors."""
    threads = dict.fromkeys((_asking_thread or 0, threading.main_thread().ident or 0))
    # No variable may hold this very frame: that cycle would keep the job's tensors alive.
    return list(filter(None, map(sys._current_frames().get, threads)))


def _ask(thread: int) -> int:
    """Tells the library what the allocating thread is doing.

    The job may fail without an answer, so this runs even after a fault has disabled the agent.
    """
    global _asking_thread
    _asking_thread = thread
    frames = _working_frames()
    if frame := next(filter(None, map(catching_frame, frames)), None):
        place = f"`{frame.f_code.co_name}` in {os.path.basename(frame.f_code.co_filename)}"
        _note(f"{place} handles out-of-memory errors itself, so device memory does not spill within it")
        return HANDLING_ERRORS
    return OPTIMIZER_STEP if any("/torch/optim/" in file for it in frames for file, _, _ in stack(it)) else OTHER


def _tell(index: int) -> int:
    link.guarded(_report)(index)
    return 0


def _figures(index: int) -> tuple[int, int] | None:
    out = _Figures()
    return (out[0], out[1]) if _library.memwarden_spill_device_figures(ctypes.c_size_t(index), out) else None


def _report(index: int) -> None:
    frames = [it for frame in _working_frames() for it in stack(frame)]
    spilled, _ = _figures(index) or (0, 0)
    steps.flush()
    link.send(
        {
            "device_spill": {
                "spill": {"pool": f"cuda:{index}", "step": steps.count.step, "bytes": spilled},
                "frames": frames[:MAX_FRAMES],
            }
        }
    )


def _add_figures(index: int, allocator: Allocator) -> None:
    if (figures := _figures(index)) is None:
        if allocator["reserved"]:
            _note("device memory can't spill under `expandable_segments` or `cudaMallocAsync`")
        return
    allocator["spilled"] = figures[0]
    # PyTorch refuses an allocation above the memory fraction without asking the device, so it can't spill.
    if allocator.get("allowed") is None and catching_frame(sys._getframe()) is None:
        allocator["spill_room"] = figures[1]


def _give_back() -> None:
    cuda = sys.modules["torch.cuda"]
    handles_errors, has_stepped = catching_frame(sys._getframe()) is not None, steps.count.step > 0
    if _library.memwarden_spill_between_steps(handles_errors, has_stepped) and cuda.is_initialized():
        cuda.empty_cache()
