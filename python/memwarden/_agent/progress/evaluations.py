"""Timing a pass over a DataLoader that takes no step, such as an evaluation. Its memory stops growing when it ends."""

from __future__ import annotations

from time import monotonic
from typing import Any

from ..core import link
from . import steps

# A step may accumulate this many batches, and fewer would not show the pace.
MIN_BATCHES = 5
# A pass is reported about this many times, and at least this many seconds apart.
REPORTS, MIN_INTERVAL_S = 10, 0.5
MAX_KNOWN_LENGTHS = 16

# Lengths, by the id of a loader's sampler. Calling `len` would run the job's code, so the job's own calls fill this.
_lengths: dict[int, int] = {}


class _Current:
    key = (0, 0)
    began = reported_at = 0.0
    first = next_report = training = 0


def remember_length(sampler: object, length: int) -> None:
    if len(_lengths) >= MAX_KNOWN_LENGTHS:
        _lengths.clear()
    _lengths[id(sampler)] = length


def observe(iterator: Any) -> None:
    fields = vars(iterator)
    done, total = fields.get("_num_yielded", 0), _lengths.get(id(fields.get("_index_sampler")))
    if done == 1:
        _Current.training = 0
    if total is None or not 0 < done <= total:
        return
    # Training's own loader has steps between its batches, however many each accumulates.
    if _Current.key == (id(iterator), steps.count.step - 1):
        _Current.training = id(iterator)
    if (key := (id(iterator), steps.count.step)) != _Current.key or done <= _Current.first:
        _Current.key, _Current.began, _Current.first, _Current.next_report = key, monotonic(), done, done + MIN_BATCHES
    elif _Current.training == id(iterator):
        return
    elif (
        done >= _Current.next_report
        and (now := monotonic()) - max(_Current.reported_at, _Current.began) >= MIN_INTERVAL_S
    ):
        _Current.reported_at, _Current.next_report, elapsed = now, done + total // REPORTS, now - _Current.began
        link.send(
            {"evaluation": {"elapsed_s": elapsed, "left_s": elapsed * (total + 1 - done) / (done - _Current.first)}}
        )
