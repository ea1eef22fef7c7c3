"""Collecting garbage and emptying the device cache every so many steps."""

import gc
import os
import sys
import threading
import weakref
from typing import Any

from memwarden import _arguments
from memwarden._readings import empty_device_cache

# After a trainer has raised, automatic collection is back within this time.
TRAIN_POLL_S = 1.0


class _GcPause:
    """Automatic collection is off while any of these is alive."""

    alive = 0

    def __init__(self) -> None:
        _GcPause.alive += 1
        gc.disable()
        self.over = threading.Event()
        self.end = weakref.finalize(self, _GcPause._end, os.getpid(), self.over)

    @staticmethod
    def _end(pid: int, over: threading.Event) -> None:
        if pid == os.getpid():
            over.set()
            _GcPause.alive -= 1
            if not _GcPause.alive:
                gc.enable()

    @staticmethod
    def end_in_child() -> None:
        """Turns collection back on in a fork. A data worker takes no steps, so nothing else would collect there."""
        if _GcPause.alive:
            _GcPause.alive = 0
            gc.enable()

    def end_with_train(self) -> None:
        """A trainer that raises calls no hook, so watch for the calling `train` to leave its thread's stack."""
        thread, over, end = threading.get_ident(), self.over, self.end

        def training() -> bool:
            frame = sys._current_frames().get(thread)
            while frame is not None and frame.f_code.co_name != "train":
                frame = frame.f_back
            return frame is not None

        def wait() -> None:
            while not over.wait(TRAIN_POLL_S):
                if not training():
                    end()

        if training():
            threading.Thread(target=wait, name="memwarden-gc", daemon=True).start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_GcPause.end_in_child)


class CleanupSchedule:
    """The two intervals, shared by every trainer's callback."""

    def __init__(self, gc_steps: int | None, empty_cache_steps: int | None, disable_auto_gc: bool) -> None:
        self.gc_steps = 0 if gc_steps is None else _arguments.steps("gc_steps", gc_steps, minimum=0)
        self.empty_cache_steps = (
            0 if empty_cache_steps is None else _arguments.steps("empty_cache_steps", empty_cache_steps, minimum=0)
        )
        self.disable_auto_gc = _arguments.flag("disable_auto_gc", disable_auto_gc)
        if disable_auto_gc and not self.gc_steps:
            raise ValueError("disable_auto_gc needs gc_steps above 0, or nothing would ever be collected")
        self._pause: _GcPause | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pause": None}

    def _start_cleanup(self) -> None:
        self._stop_cleanup()
        # If the user turned the collector off, it must not be turned on afterwards.
        if self.disable_auto_gc and (gc.isenabled() or _GcPause.alive):
            self._pause = _GcPause()

    def _stop_cleanup(self) -> None:
        if self._pause is not None:
            self._pause.end()
            self._pause = None

    def _clean(self, step: int, taken: int = 1) -> None:
        """Runs each cleanup whose interval has a multiple among the `taken` steps up to `step`."""
        if self.gc_steps > 0 and step % self.gc_steps < taken:
            gc.collect()
        if self.empty_cache_steps > 0 and step % self.empty_cache_steps < taken:
            empty_device_cache()
