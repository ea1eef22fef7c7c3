"""What the public package asks of a running agent, whether the supervisor's copy or its own."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from .core import imports, link, waker
from .core.hooks import EVIDENCE, RESCUE, STEPS
from .core.protocol import VERSION
from .devices import readings
from .progress import steps
from .startup import start
from .startup.start import attach, detach, is_enabled

if TYPE_CHECKING:
    from pathlib import Path

    from .core.protocol import Peak
    from .rescue.guard import Loop

__all__ = [
    "EVIDENCE",
    "RESCUE",
    "STEPS",
    "VERSION",
    "attach",
    "create_rescue_state",
    "detach",
    "expect_steps",
    "is_enabled",
    "remove_save",
    "report_devices",
    "report_end",
    "rescue_loop",
    "save_identity",
    "send_peaks",
    "start_counting",
    "start_waker",
    "stop_counting",
    "stop_waker",
]


stop_waker = waker.stop
report_end = link.guarded(start.report_end)


def start_waker() -> None:
    """Starts the waker, for an attached process that may take no steps. The main thread must call it."""
    waker.start()
    link.send({"hello": {}})


def expect_steps() -> None:
    """Tells the watcher that memory taken before the first step is start-up."""
    imports.watcher.expects_steps = True
    link.send({"importing": {"expects_steps": True}})


def start_counting(total: int | None) -> Callable[[int], None]:
    """The caller counts steps in place of the hooks. Returns the function to call with each step's number."""
    count, guarded_advance = steps.count, link.guarded(steps.advance)
    count.trainer_counts, count.total = True, total

    def advance(step: int) -> None:
        # Most steps only store their number, which can't fail and so needs no guard.
        if count.step and monotonic() < count.next_poll:
            count.step, count.unsent = step, True
        else:
            guarded_advance(step)

    return advance


def stop_counting() -> None:
    link.guarded(steps.flush)()
    steps.count.trainer_counts = False


def report_devices() -> None:
    """Reports device memory between steps, even if no hook has seen a device's module load."""
    steps.REPORTERS["devices"] = readings.report


def send_peaks(peaks: list[Peak]) -> None:
    link.send({"peaks": peaks})


def rescue_loop(save: Callable[[Path], object], total_steps: int | None) -> Loop:
    """Starts the rescue of a plain loop. It needs `RESCUE`, and every rank must call it."""
    from .rescue.guard import Loop

    return Loop(save, total_steps)


def create_rescue_state(save_root: str, earlier_saves: list[str], arguments: str) -> None:
    """For rescue without a supervisor, once attached."""
    from .rescue import state

    state.create(save_root, earlier_saves, arguments)


def save_identity(directory: str) -> dict[str, Any]:
    """What a save's manifest says of the job that made it."""
    from .rescue import saves

    return dict(saves.manifest(directory).get("job", {}))


def remove_save(directory: str) -> None:
    from .rescue import saves

    saves.remove(directory)
