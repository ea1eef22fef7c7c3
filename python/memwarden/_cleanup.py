"""The cleanup callback, for any trainer."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from memwarden._agent.frameworks.lightning import PACKAGES as LIGHTNING_PACKAGES
from memwarden._cleanup_schedule import CleanupSchedule

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    # Other trainers use this callback too, and Hugging Face's calls hooks by name, so no base class is needed.
    TrainerCallback = object


class GarbageCollectionCallback(CleanupSchedule, TrainerCallback):
    """Collects every `gc_steps` steps and empties the device cache every `empty_cache_steps`; 0 or less is off.

    The counts come from the keywords, or else from `trainer.config.training`. With `disable_auto_gc`, Python's own
    collections stop while training, so that every rank pauses at the same step; forked data workers still collect.
    """

    if not TYPE_CHECKING:

        def __new__(cls, *args, **kwargs):
            # Lightning accepts only its own subclasses, which can't be made until the job has imported it.
            if cls is GarbageCollectionCallback and any(map(sys.modules.get, LIGHTNING_PACKAGES)):
                cls = _for_any_trainer()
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


@functools.cache
def _for_any_trainer() -> type:
    """What `GarbageCollectionCallback` makes once Lightning has been imported."""
    from memwarden import lightning

    bases = GarbageCollectionCallback, lightning.GarbageCollectionCallback
    return type("_ForAnyTrainer", bases, {"__module__": __name__})


if not TYPE_CHECKING:

    def __getattr__(name):
        # Pickle finds a class by its name.
        if name == "_ForAnyTrainer":
            return _for_any_trainer()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Every other hook of any trainer."""


def _setting(trainer: Any, name: str) -> Any:
    try:
        return getattr(trainer.config.training, name)
    except AttributeError:
        problem = f"{type(trainer).__name__} has no config.training.{name}"
        raise TypeError(f"{problem}; use GarbageCollectionCallback(gc_steps=..., empty_cache_steps=...)") from None
