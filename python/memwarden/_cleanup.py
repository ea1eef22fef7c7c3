"""Collecting garbage and emptying the device cache on a cadence."""

import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from memwarden import _arguments
from memwarden._readings import empty_device_cache

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    # Trainers other than Hugging Face's use this callback too, and it calls hooks by name alone.
    TrainerCallback = object

LIGHTNING_NAMES = ("lightning.pytorch", "pytorch_lightning")


class _Pause:
    """Automatic collection is off while any of these is alive."""

    alive = 0

    def __init__(self) -> None:
        _Pause.alive += 1
        gc.disable()
        self.over = threading.Event()
        self.end = weakref.finalize(self, _Pause._end, os.getpid(), self.over)

    @staticmethod
    def _end(pid: int, over: threading.Event) -> None:
        if pid == os.getpid():
            over.set()
            _Pause.alive -= 1
            if not _Pause.alive:
                gc.enable()

    @staticmethod
    def end_in_child() -> None:
        """A data worker takes no steps, so nothing else would ever collect there."""
        if _Pause.alive:
            _Pause.alive = 0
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
            while not over.wait(1.0):
                if not training():
                    end()

        if training():
            threading.Thread(target=wait, name="memwarden-gc", daemon=True).start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Pause.end_in_child)


class Cleanup:
    """The two cadences, shared by every trainer's callback."""

    def __init__(self, gc_steps: int | None, empty_cache_steps: int | None, disable_auto_gc: bool) -> None:
        self.gc_steps = 0 if gc_steps is None else _arguments.steps("gc_steps", gc_steps, least=0)
        self.empty_cache_steps = (
            0 if empty_cache_steps is None else _arguments.steps("empty_cache_steps", empty_cache_steps, least=0)
        )
        self.disable_auto_gc = _arguments.flag("disable_auto_gc", disable_auto_gc)
        if disable_auto_gc and not self.gc_steps:
            raise ValueError("disable_auto_gc needs gc_steps above 0, or nothing would ever be collected")
        self._pause: _Pause | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pause": None}

    def _start_cleanup(self) -> None:
        self._stop_cleanup()
        # A collector that the user turned off is not ours to turn on afterwards.
        if self.disable_auto_gc and (gc.isenabled() or _Pause.alive):
            self._pause = _Pause()

    def _stop_cleanup(self) -> None:
        if self._pause is not None:
            self._pause.end()
            self._pause = None

    def _clean(self, step: int, taken: int = 1) -> None:
        """Runs each cadence that has a multiple among the `taken` steps up to `step`."""
        if self.gc_steps > 0 and step % self.gc_steps < taken:
            gc.collect()
        if self.empty_cache_steps > 0 and step % self.empty_cache_steps < taken:
            empty_device_cache()


class GarbageCollectionCallback(Cleanup, TrainerCallback):
    """Collects every `gc_steps` steps and empties the device cache every `empty_cache_steps`; 0 or less is off.

    The counts come from the keywords, or else from `trainer.config.training`. With `disable_auto_gc`, Python's own
    collections stop while training, so that every rank pauses at the same step; forked data workers still collect.
    """

    if not TYPE_CHECKING:

        def __new__(cls, *args, **kwargs):
            # Lightning accepts only its own subclasses, which can't be made until the job has imported it.
            if cls is GarbageCollectionCallback and any(map(sys.modules.get, LIGHTNING_NAMES)):
                from memwarden.lightning import _ForAnyTrainer as cls
            return super().__new__(cls)

    def __init__(
        self,
        trainer: Any = None,
        *,
        gc_steps: int | None = None,
        empty_cache_steps: int | None = None,
        disable_auto_gc: bool = False,
    ) -> None:
        if trainer is not None:
            gc_steps = _setting(trainer, "gc_steps") if gc_steps is None else gc_steps
            empty_cache_steps = (
                _setting(trainer, "empty_cache_steps") if empty_cache_steps is None else empty_cache_steps
            )
        elif gc_steps is None and empty_cache_steps is None:
            raise TypeError("GarbageCollectionCallback needs a trainer, gc_steps or empty_cache_steps")
        super().__init__(gc_steps=gc_steps, empty_cache_steps=empty_cache_steps, disable_auto_gc=disable_auto_gc)
        self.trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._start_cleanup()
        if self._pause is not None:
            self._pause.end_with_train()

    def on_step_end(self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any) -> None:
        """Takes `(state)`, or Hugging Face's `(args, state, control)`."""
        self._clean((args if state is None else state).global_step)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._stop_cleanup()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., None]:
            if not name.startswith("on_"):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            self.__dict__[name] = _ignore
            return _ignore


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Every other hook of any trainer."""


def _setting(trainer: Any, name: str) -> Any:
    try:
        return getattr(trainer.config.training, name)
    except AttributeError:
        problem = f"{type(trainer).__name__} has no config.training.{name}"
        raise TypeError(f"{problem}; use GarbageCollectionCallback(gc_steps=..., empty_cache_steps=...)") from None
