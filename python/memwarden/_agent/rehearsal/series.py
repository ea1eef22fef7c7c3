"""What a process holds from one step or batch to the next. The judge tells growth from it."""

from __future__ import annotations

import mmap
import os
from functools import cache
from typing import TYPE_CHECKING

from . import host_pages, native

if TYPE_CHECKING:
    from ..core import protocol

# Past this many readings, every other one is dropped.
MAX_READINGS = 64
# Less than this from one step to the next is malloc's noise.
HOST_NOISE_BYTES = 128 << 10


@cache
def _statm(pid: int) -> int:
    """The file stays open, since each `open` stops the job for the tracer."""
    return os.open("/proc/self/statm", os.O_RDONLY)


def host_bytes() -> int:
    _, resident, shared, *_ = map(int, os.pread(_statm(os.getpid()), 256, 0).split())
    return (resident - shared) * mmap.PAGESIZE + max(host_pages.Total.unfilled, 0)


def is_rising(readings: list[int], noise: int) -> bool:
    """Whether each of the last two pairs of steps has added something. One jump is no growth."""
    return len(readings) < 5 or all(readings[at] - readings[at - 2] > 2 * noise for at in (-1, -3))


class Series:
    def __init__(self, phase: protocol.Phase) -> None:
        self.phase, self.count, self.stride = phase, 0, 1
        # By card, and under None for the host.
        self.readings: dict[int | None, list[int]] = {None: []}

    def add(self) -> None:
        self.count += 1
        if self.count % self.stride:
            return
        for _, figures in native.devices():
            self.readings.setdefault(figures.card, []).append(figures.level)
        self.readings[None].append(host_bytes())
        if len(self.readings[None]) == MAX_READINGS:
            self.stride *= 2
            self.readings = {card: readings[::-2][::-1] for card, readings in self.readings.items()}

    def describe(self, left: int | None) -> list[protocol.Series]:
        """`left` is how many more steps or batches the real job takes, if that is known."""
        return [
            {"phase": self.phase, "card": card, "readings": it, "stride": self.stride, "done": self.count, "left": left}
            for card, it in self.readings.items()
        ]
