"""What a rehearsal does with any trainer. The trainer counts the steps, and is told when it may skip ahead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.patching import around
from . import collectives, findings, labels, optimizers, progress, replay
from .native import LEVEL, SERIAL, shared
from .progress import Round, Steps
from .series import Series

# After steps have been skipped, the next real one is this many times as far on.
SKIP_FACTOR = 4


class Training:
    """One run of a trainer's loop."""

    def __init__(self) -> None:
        self.has_shown_enough = False
        self.level, self.skipped_before = 0, Steps.skipped
        optimizers.Now.has_trainer = True
        progress.begin_training()

    def end_step(self, left: int | None, can_skip: bool) -> bool:
        """Says whether the trainer is to go ahead to its later events. Every rank gets the same answer."""
        optimizers.end_step()
        has_risen, self.level = shared[LEVEL] > self.level, shared[LEVEL]
        if self.has_shown_enough and (has_risen or Steps.last_new >= Steps.count):
            self.has_shown_enough, Steps.series = False, Series("forward")
        elif not self.has_shown_enough:
            can_skip |= Steps.skipped > self.skipped_before
            self.has_shown_enough = progress.has_shown_enough(left=left, can_skip=can_skip, has_trainer=True)
        return collectives.all_agree(self.has_shown_enough)

    def skip(self, step: int, total: int, pass_step: Callable[[int], bool] | None) -> int:
        """Moves over steps after `step`, and gives the last of them. `pass_step` may ask for a real one sooner."""
        last, serial = min(SKIP_FACTOR * step, total - 1), shared[SERIAL]
        for number in range(step + 1, last + 1) if pass_step else ():
            if (pass_step and pass_step(number)) or shared[SERIAL] != serial:
                last = number
                break
        Steps.skipped += max(last - step, 0)
        Round.number += 1
        replay.note_replay()
        return max(last, step)

    def end(self) -> None:
        optimizers.Now.has_trainer = False


def in_phase(owner: object, method: str, phase: int, covers: str | None = None) -> None:
    """Labels what a trainer's method allocates."""

    @around(owner, method)
    def _(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if covers:
            findings.tell_once({"covered": covers})
        with labels.stage(phase):
            return call(*args, **kwargs)
