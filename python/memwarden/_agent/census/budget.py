"""The time and memory that a census may take."""

from __future__ import annotations

from time import monotonic, thread_time

from ..core import link, stdlib

# Many projects have a `resource.py`.
resource = stdlib.load_privately("resource")

# The job stands still during a census, and should lose less than a second.
MAX_CPU_S = 0.8
# This limit is longer, since a crowded machine slows the job's own steps as much as the census.
MAX_WALL_S = 8.0
# A check makes system calls, so it is made once for this many objects.
CHECK_EVERY = 128

# Pages that a forked process has copied stay copied, so all of its censuses share one allowance.
_copied_bytes = 0


class BudgetExceeded(Exception):
    """A census has reached a limit, which the error's text names."""


def _faulted_bytes() -> int:
    """Page faults count both what the census allocates and what it copies by touching."""
    return int(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * resource.getpagesize())


class Budget:
    def __init__(self, max_bytes: int) -> None:
        self.cpu_ends = thread_time() + MAX_CPU_S
        self.wall_ends = monotonic() + MAX_WALL_S
        self.faulted = _faulted_bytes()
        self.max_bytes = max_bytes - _copied_bytes
        # The share of the time that is kept for later work.
        self.reserved = 0.0

    def bytes_left(self) -> int:
        return self.max_bytes - (_faulted_bytes() - self.faulted)

    def check(self) -> None:
        if thread_time() > self.cpu_ends - self.reserved * MAX_CPU_S:
            raise BudgetExceeded(f"its budget of {MAX_CPU_S} s of CPU time")
        if monotonic() > self.wall_ends - self.reserved * MAX_WALL_S:
            raise BudgetExceeded(f"its timeout of {MAX_WALL_S} s")
        if self.bytes_left() < 0:
            raise BudgetExceeded(f"its memory budget of {max(self.max_bytes, 0)} bytes")

    def close(self) -> None:
        global _copied_bytes
        if link.forked:
            _copied_bytes += _faulted_bytes() - self.faulted
