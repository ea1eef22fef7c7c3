"""The job's training steps, and when it last did something new. The judge decides from these how far to go."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING, Any

from ..core import frames
from . import bill, findings, native
from .native import LEVEL, PEAK, SERIAL, STEP, shared
from .series import Series

if TYPE_CHECKING:
    from ..core.protocol import LoopProgress

# Step 1 creates the optimizer's state, and step 2 runs with it. What later steps leave behind is growth.
START_UP_STEPS = 2
# A step that raises the peak by this factor, beyond what it has kept, did something new.
PEAK_JUMP = 1.01
MIN_LASTING_SHARE = 0.005
# This only paces what is displayed.
POSITION_INTERVAL_S = 1.0


class Steps:
    count = 0
    # Steps that a trainer's counter was moved over.
    skipped = 0
    last_new = 0
    # Batches that any DataLoader has given.
    batches = 0
    # The step at which the judge is asked next.
    next_look = 1
    series = Series("forward")
    # How many batches the training loader has yet to give in its first epoch.
    first_epoch_left = 0


class Round:
    """No work is replayed until it has really run in the present round."""

    number = 0


class _LastStep:
    peak = reserved = level = gain = serial = first_serial = batch_serial = first_batch_serial = 0
    told_at = 0.0


def note_new() -> None:
    """Notes new work. It changes what is in memory beside the replayed work, so all work must really run again."""
    Steps.last_new = Steps.count + 1
    Round.number += 1


def tell_position() -> None:
    if (now := time.monotonic()) > _LastStep.told_at + POSITION_INTERVAL_S:
        _LastStep.told_at = now
        bill.report()
        findings.tell({"position": {"step": Steps.count + Steps.skipped, "frames": frames.stack(sys._getframe())}})


def end_step() -> None:
    native.close_run(0)
    last, peak, level = _LastStep, shared[PEAK], shared[LEVEL]
    if peak > last.peak * PEAK_JUMP + max(level - last.level, 0):
        note_new()
    reserved = sum(figures.peak_reserved for _, figures in native.devices())
    # A step that has made something lasting, such as an optimizer's state, is no model for later ones.
    gain, earlier_gain = level - last.level, max(last.gain, 0)
    last.gain = gain
    if reserved > last.reserved * PEAK_JUMP or gain > 2 * earlier_gain + MIN_LASTING_SHARE * peak:
        Round.number += 1
    Steps.count = shared[STEP] = Steps.count + 1
    Steps.series.add()
    if Steps.count <= START_UP_STEPS:
        last.first_serial = shared[SERIAL]
    bill.Now.earlier_steps = last.first_serial, last.serial
    last.peak, last.reserved, last.level, last.serial = peak, reserved, level, shared[SERIAL]
    tell_position()


def end_batch(count: int) -> None:
    """Ends a batch in a pass that takes no steps. What its earlier batches have left behind is growth too."""
    last = _LastStep
    if count <= START_UP_STEPS:
        last.first_batch_serial = shared[SERIAL]
    bill.Now.earlier_steps, last.batch_serial = (last.first_batch_serial, last.batch_serial), shared[SERIAL]


def is_round(count: int) -> bool:
    """10, 20, 50, 100 and so on. Jobs schedule their own events at such numbers."""
    return count >= 10 and count % 10 == 0 and str(count).rstrip("0") in ("1", "2", "5")


def is_early(count: int) -> bool:
    """True for each of the first counts, and for each power of two. It paces work that is needed only now and then."""
    return count <= 8 or count.bit_count() == 1


def has_shown_enough(*, left: int | None = None, can_skip: bool = False, has_trainer: bool = False) -> bool:
    """Call it after each step. Without a trainer that can end its own loop, `fit` then stops the job here."""
    if Steps.count < Steps.next_look and not can_skip:
        return False
    bill.report()
    progress: LoopProgress = {
        "steps": Steps.count,
        "skipped": Steps.skipped,
        "last_new": Steps.last_new,
        "first_epoch_left": Steps.first_epoch_left,
        "has_trainer": has_trainer,
        "can_skip": can_skip,
        "series": Steps.series.describe(left),
    }
    next_look: Any = findings.ask({"progress": progress})
    Steps.next_look = next_look or 0
    return next_look is None


def begin_training() -> None:
    """Starts a new series of readings, since a trainer may train many times."""
    Steps.series, Steps.next_look = Series("forward"), 0
    note_new()


def report_end() -> None:
    if Steps.count:
        findings.tell({"steps": {"run": Steps.count, "skipped": Steps.skipped}})
        for series in Steps.series.describe(0):
            findings.tell({"series": series})
