"""The step count, and the agent's work between steps: reporting, and serving requests."""

from __future__ import annotations

import sys
from time import monotonic

from ..core import link, requests

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..core.protocol import Progress

# The interval between polls, as a share of the time run so far. A long job needs them less often.
POLL_INTERVAL_SHARE = 0.01
# More often than this, polling would show in the time of a quick step.
MIN_POLL_INTERVAL_S = 0.1
# A request waits no longer than this for a job that takes steps.
MAX_POLL_INTERVAL_S = 2.0


class Count:
    """The step count. It counts an optimizer's steps or a trainer's, or a DataLoader's batches if there are neither."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.step = 0
        self.total: int | None = None
        self.batches = 0
        # The ids of the optimizers that have taken part in this step, and that id if there is just one.
        self.stepped: set[int] = set()
        self.sole_optimizer: int | None = None
        # A trainer or a callback reports steps, so optimizers are not counted.
        self.trainer_counts = False
        # Set by a trainer that leaves the reporting to optimizers, but has its own number for the step under way.
        self.trainer_step: Callable[[], int | None] | None = None
        self.started = monotonic()
        self.next_poll = 0.0
        self.unsent = False
        # The step at which a module last went from training to evaluation, once a device is in use.
        self.evaluating_since: int | None = None


# Never rebound, so that hooks can hold it directly.
count = Count()
# Called at each poll.
REPORTERS: dict[str, Callable[[], None]] = {}


def flush() -> None:
    if count.unsent:
        distributed = sys.modules.get("torch.distributed")
        if link.rank is None and distributed and distributed.is_available() and distributed.is_initialized():
            link.rank = distributed.get_rank()
        progress: Progress = {"step": count.step or count.batches, "total": count.total, "batches": not count.step}
        count.unsent = not link.send({"progress": progress})


def poll() -> None:
    """Reports and serves requests, if that is due."""
    now = monotonic()
    if now < count.next_poll or requests.holds:
        return
    interval = (now - count.started) * POLL_INTERVAL_SHARE
    count.next_poll = now + min(max(interval, MIN_POLL_INTERVAL_S), MAX_POLL_INTERVAL_S)
    if link.directory:
        flush()
        for report in REPORTERS.values():
            report()
        requests.serve()


def advance(step: int) -> None:
    if not count.step:
        count.next_poll = 0.0
    count.step, count.unsent = step, True
    # Checked here too, to save most steps a call.
    if monotonic() >= count.next_poll:
        poll()
