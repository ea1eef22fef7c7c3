"""Checking that a restarted script feeds its trainer the same data as before.

As training begins, a forked copy of the process reads and collates some rows with every generator seeded, so random
augmentation comes out the same in each attempt. A second copy finds the fields that are random even so, and those are
not compared. Nor is data that depends on how far training has come, or that the model itself produces.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from ..core import spill_forks
from . import batch_digests, isolation, rng
from .persistent_workers import dataset_length

# Many collators refuse a single row.
ROWS_PER_BATCH = 2
MAX_BATCHES = 1024
# A forked copy starts no new batch after `READ_S`, and is killed after `TIMEOUT_S`.
READ_S, TIMEOUT_S = 0.4, 5.0
# A resume reads as many batches as the save has, if it can in this long.
RESUMED_READ_S = 4.0
# Successive multiples of this share are spread evenly, however few are taken.
GOLDEN_SHARE = (math.sqrt(5) - 1) / 2
DAY_S = 86_400
# A step and an epoch that lie past any schedule. It is prime, so that cycles come out differently too.
LATE = 1_000_003

# For each loader: its dataset's `length`, the digests of its `batches`, and the fields that are `random`.
Sample = list[dict[str, Any]]


class Trainer(NamedTuple):
    model: Any
    # Makes the trainer's counters read as if training were far advanced. It is called only in a copy.
    advance: Callable[[], object]


def _row_numbers(length: int) -> Iterator[list[int]]:
    count = -(-length // ROWS_PER_BATCH)
    step = next(it for it in range(int(count * GOLDEN_SHARE) + 1, 2 * count + 3) if math.gcd(it, count) == 1)
    for first in (number * step % count * ROWS_PER_BATCH for number in range(count)):
        yield [row % length for row in range(first, first + ROWS_PER_BATCH)]


def _rows(dataset: Any, length: int | None) -> Iterator[list[Any]]:
    if isinstance(dataset, sys.modules["torch"].utils.data.IterableDataset):
        stream = iter(dataset)
        return iter(lambda: list(islice(stream, ROWS_PER_BATCH)), [])
    return ([dataset[row] for row in rows] for rows in _row_numbers(length or 0))


def _read(loader: Any, length: int | None, count: int, seconds: float) -> Iterator[dict[str, Any]]:
    ends = time.monotonic() + seconds
    rng.seed_all(0)
    for number, rows in enumerate(islice(_rows(loader.dataset, length), count), 1):
        try:
            batch = loader.collate_fn(rows) if loader.batch_sampler is not None else list(map(loader.collate_fn, rows))
        except Exception:
            batch = rows
        yield batch_digests.of_batch(batch)
        if time.monotonic() > ends:
            return
        rng.seed_all(number)


def _sample_of(loader: Any, trainer: Trainer, count: int, seconds: float) -> dict[str, Any]:
    if not isinstance(loader, sys.modules["torch"].utils.data.DataLoader):
        return {"length": None, "batches": [], "random": set()}
    length = dataset_length(loader.dataset)

    def read() -> Iterator[dict[str, Any]]:
        for module in trainer.model.modules():
            module.register_forward_pre_hook(lambda *_: sys.exit())
        return _read(loader, length, count, seconds)

    def read_again() -> Iterator[dict[str, Any]]:
        """Reads with the clock a day later, and with any generator that `rng` doesn't track advanced by a batch."""
        now, now_ns = time.time, time.time_ns
        vars(time).update(time=lambda: now() + DAY_S + 1, time_ns=lambda: now_ns() + (DAY_S + 1) * 10**9)
        trainer.advance()
        list(_read(loader, length, 1, 0))
        return _read(loader, length, len(first), 2 * seconds)

    # After a fork, spilled memory that is written returns to RAM.
    first = isolation.results(read, TIMEOUT_S) if count and not spill_forks.has_spilled() else []
    second = first and isolation.results(read_again, TIMEOUT_S)
    return {"length": length, "batches": first[: len(second)], "random": set(_differences(first, second))}


def take(loaders: list[Any], trainer: Trainer, saved: Sample | None) -> Sample:
    if saved is None or len(saved) != len(loaders):
        return [_sample_of(it, trainer, MAX_BATCHES, READ_S / len(loaders)) for it in loaders]
    counts = (len(it["batches"]) for it in saved)
    return [_sample_of(it, trainer, count, RESUMED_READ_S) for it, count in zip(loaders, counts, strict=True)]


def _differences(first: list[dict[str, Any]], second: list[dict[str, Any]]) -> dict[str, int]:
    """For each field that differs, the number of batches in which it does."""
    counts: dict[str, int] = {}
    for ours, theirs in zip(first, second, strict=False):
        for field in ours | theirs:
            if not batch_digests.are_same(ours.get(field), theirs.get(field)):
                counts[field] = counts.get(field, 0) + 1
    return counts


def difference(saved: Sample, now: Sample) -> str | None:
    if len(saved) != len(now):
        return f"it has {len(now)} training loaders, and had {len(saved)}"
    for before, after in zip(saved, now, strict=True):
        if None not in (before["length"], after["length"]) and before["length"] != after["length"]:
            return f"its dataset has {after['length']:,} rows, and had {before['length']:,}"
        counts = _differences(before["batches"], after["batches"])
        if fields := [it for it in counts if it not in before["random"] | after["random"]]:
            field, compared = max(fields, key=counts.__getitem__), min(len(before["batches"]), len(after["batches"]))
            return f"`{field}` differs in {counts[field]:,} of the {compared:,} small batches that were compared"
    return None


def is_conclusive(saved: Sample, now: Sample) -> bool:
    """Whether any field of each loader could be compared."""
    return all(
        before["batches"] and after["batches"] and set(before["batches"][0]) - before["random"] - after["random"]
        for before, after in zip(saved, now, strict=True)
    )
