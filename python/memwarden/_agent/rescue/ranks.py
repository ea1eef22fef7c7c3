"""Agreement between ranks. Nothing is exchanged unless every rank has checked in."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from typing import Any

# Ranks start training within seconds of each other. One that takes longer probably lacks memwarden.
CHECK_IN_TIMEOUT_S = 15.0
# Short beside the timeout, without flooding the store.
CHECK_IN_POLL_S = 0.02


class Ranks:
    def __init__(self) -> None:
        dist: Any = sys.modules.get("torch.distributed")
        self.dist: Any = dist if dist is not None and dist.is_available() and dist.is_initialized() else None
        self.rank: int = self.dist.get_rank() if self.dist else 0
        self.count: int = self.dist.get_world_size() if self.dist else 1
        self.store: Any = None
        self.has_cpu_backend = True
        self.rounds = 0

    def check_in(self) -> str | None:
        """Returns the reason if the ranks can't act together. Every rank that calls it gets the same answer."""
        if self.count == 1:
            alone = self.dist is not None or os.environ.get("WORLD_SIZE", "1") == "1"
            return None if alone else "it has several ranks, and no process group when training starts"
        # The kinds of device that the group has a backend for, whether or not the job named one.
        kinds = [it.type for it in self.dist.group.WORLD._device_types]
        self.has_cpu_backend = "cpu" in kinds or not kinds
        prefix = f"memwarden-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self.store = self.dist.PrefixStore(prefix, self.dist.distributed_c10d._get_default_store())
        present = self._count_in("present", CHECK_IN_TIMEOUT_S)
        # The first rank to decide does so for all, so a late rank can't disagree with one that gave up waiting.
        present = int(self.store.compare_set("answered", "", str(present)))
        if present == self.count:
            return None
        return (
            f"only {present} of {self.count} ranks answered within {CHECK_IN_TIMEOUT_S:.0f} s; each node needs --rescue"
        )

    def _count_in(self, key: str, timeout_s: float) -> int:
        """Returns how many ranks have called it, once all of them have or the time is up."""
        deadline, present = time.monotonic() + timeout_s, self.store.add(key, 1)
        while present < self.count and time.monotonic() < deadline:
            time.sleep(CHECK_IN_POLL_S)
            present = self.store.add(key, 0)
        return int(present)

    def all_max(self, *values: int) -> list[int]:
        """Each value's maximum over the ranks. It waits, and fails, as the job's own collectives do."""
        if self.count == 1:
            return list(values)
        if not self.has_cpu_backend:
            return self._all_max_through_store(values)
        torch = sys.modules["torch"]
        shared = torch.tensor(values, dtype=torch.int64, device="cpu")
        self.dist.all_reduce(shared, op=self.dist.ReduceOp.MAX)
        return [int(value) for value in shared.tolist()]

    def _all_max_through_store(self, values: tuple[int, ...]) -> list[int]:
        """Uses the store, since NCCL needs this rank's device, which only the job knows. The last rank computes it."""
        store, now, before = self.store, self.rounds, self.rounds - 1
        self.rounds += 1
        store.set(f"values-{self.rank}", " ".join(map(str, values)))
        if store.add("came", 1) == self.rounds * self.count:
            each = [map(int, store.get(f"values-{rank}").split()) for rank in range(self.count)]
            store.delete_key(f"answer-{before}")
            store.set(f"answer-{now}", " ".join(str(max(column)) for column in zip(*each, strict=True)))
        return [int(word) for word in store.get(f"answer-{now}").split()]

    def leave(self) -> None:
        """Call it before exiting.

        Rank 0 may host the store, so it waits until the others have read their last answer.
        """
        if not self.has_cpu_backend:
            with suppress(RuntimeError):
                self._count_in("left", CHECK_IN_TIMEOUT_S if self.rank == 0 else 0)

    def leaves_after_first(self) -> bool:
        """Whether this rank must let rank 0 exit first.

        The supervisor stops the launcher at the first exit, and rank 0 may still be using the launcher's store.
        """
        return self.rank > 0 and not self.has_cpu_backend and os.environ.get("GROUP_RANK") == "0"

    def any(self, value: bool) -> bool:
        return bool(self.all_max(int(value))[0])

    def broadcast(self, key: str, text: str, source: int = 0) -> str:
        """Returns the text that the rank `source` passed."""
        if self.count == 1:
            return text
        if self.rank == source:
            self.store.set(key, f"={text}")
        self.all_max(0)
        text = str(self.store.get(key).decode()[1:])
        self.all_max(0)
        return text
