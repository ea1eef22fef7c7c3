"""Resuming a DataLoader in the middle of an epoch, with the same batches as if it had never stopped.

The loader really iterates over the batches already used, so that its sampler and the order of its workers come out the
same. But those batches are not fetched: that would take long, and would leak again whatever the dataset leaks. Instead,
each worker is given the random state that it had after its last batch. The main process is given the state that it had
before any batch that it fetched ahead.
"""

from __future__ import annotations

import os
import signal
import sys
import weakref
import zlib
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

from .. import DIRECTORY
from ..core import link
from ..core.patching import around, call_before
from ..progress import batches
from . import contents, owners, persistent_workers, rng, seeds, sigterm
from . import state as rescue_state
from .persistent_workers import fingerprint
from .script_state import ScriptState, Snapshot

# The worker id that means the main process. Saves store it, as they do the keys of `position` and the names of marks.
MAIN_PROCESS = -1
# The batch number of a state that dates from before the epoch's first batch.
BEFORE_EPOCH = -1
# A trainer fetches a batch or two ahead of the one it uses.
KEPT_STATES = 3
# Workers are asked for this many batches ahead at most.
KEPT_ORDERS = 4096
# A forked worker copies each page that it looks at.
MAX_OBJECTS_IN_WORKER = 500
SAMPLER_PATHS = ("", "sampler", "batch_sampler.sampler", "batch_sampler.batch_sampler.sampler")

_active: LoaderTracker | None = None
# Loaders whose persistent workers are running, and those that were when the job was saved.
_persistent: weakref.WeakSet[Any] = weakref.WeakSet()
_were_persistent: list[object] = []
_prepared_worker = 0


class FetchRequest:
    """Sent to a fetcher in place of an index, with whether to skip the batch and the RNG states to restore."""

    def __init__(self, index: object, skip: bool, states: dict[int, rng.State]) -> None:
        self.index, self.skip, self.states = index, skip, states


class LoaderTracker:
    """Tracks the position in each epoch's data. Only a plain, indexed DataLoader can be tracked exactly."""

    def __init__(self, source: Any, others: dict[str, Any]) -> None:
        """`source` may be a list. `others` are objects that a dataset or collator may refer to, but are not data."""
        global _active
        self.source, sources = source, source if type(source) is list else [source]
        self.loaders = [getattr(it, "base_dataloader", it) for it in sources]
        is_accelerate_shard = any(kind.__name__ == "DataLoaderShard" for kind in type(source).__mro__)
        loader = self.loaders[0] if is_accelerate_shard else source
        self.loader = loader if _is_plain(loader) else None
        found = owners.find({"data": self.loaders}, others.values(), is_data=True)
        rng.follow(found)
        self.state = ScriptState(found, others)
        self.state_at_start: Snapshot | None = None
        # For the latest batches, by their numbers: a checksum of the rows that were asked for up to each.
        self.orders: deque[tuple[int, int]] = deque(maxlen=KEPT_ORDERS)
        # On a resume, the trainer's first iterator would be thrown away, and might advance a sampler. This empties it.
        self.gives_no_batches = False
        # For each fetcher: batch numbers with RNG states, taken after the batch in a worker and before it in this
        # process.
        self.states: dict[int, list[tuple[int, rng.State]]] = {}
        self.resumed: dict[str, Any] | None = None
        self.requested = self.received = 0
        self.marks: dict[str, rng.State] = {}
        # This is off while the script's own code runs. An iterator made then only inspects the data, and starts no
        # epoch.
        self.follows_iterators = True
        skipped = [type(others[name]) for name in ("trainer", "accelerator") if name in others]
        optimizer = sys.modules["torch"].optim.Optimizer
        self.selection = contents.selection_digest(getattr(loader, "dataset", None), (*skipped, optimizer))
        # A training loader that has been replaced will not be started again.
        for old in _active.loaders if _active is not None else ():
            if _is_plain(old) and not any(it is old for it in self.loaders):
                _persistent.discard(old)
        _active = self

    def close(self) -> None:
        global _active
        _active = None
        _were_persistent.clear()
        persistent_workers.restore([])

    def new_epoch(self) -> None:
        """The sampler may be seeded when the loader starts, or when it is first asked for an index."""
        # The Trainer begins an epoch before it starts the loader, and both come here.
        if self.resumed is not None and self.resumed.get("replayed") and (self.requested or self.loader is None):
            self.resumed = None
        self.requested = self.received = 0
        self.marks = {}
        self.orders.clear()
        kept = self.loader is not None and self.loader.persistent_workers and self.loader.num_workers > 0
        self.states = {worker: [(BEFORE_EPOCH, states[-1][1])] for worker, states in self.states.items() if kept}
        if self._is_resuming_epoch() and self.resumed is not None and (saved := self.resumed.get("state")):
            self.state.restore(saved["start"])
            # Without workers, batches come from the dataset's state at the saved step. Only the sampler starts again.
            if self.loader is not None and self.loader.num_workers == 0:
                self.state.restore(saved["now"], only=lambda path: "sampler" not in repr(path))
        self.state_at_start = self.state.capture()
        self.mark("start")

    def _is_resuming_epoch(self) -> bool:
        """Whether the saved epoch had begun to draw data. If not, it simply continues from the state at the save."""
        return self.resumed is not None and bool(self.resumed["used"] or "first index" in self.resumed["marks"])

    def mark(self, moment: str) -> None:
        if self.resumed is not None and self._is_resuming_epoch():
            self._restore(self.resumed["marks"].get(moment))
        self.marks[moment] = self._capture()

    def _generators(self) -> Iterator[tuple[str, Any]]:
        for path in SAMPLER_PATHS:
            owner = self.source if self.loader is None else self.loader
            for name in [*filter(None, path.split(".")), "generator"]:
                owner = getattr(owner, name, None)
            if isinstance(owner, sys.modules["torch"].Generator):
                yield path, owner

    def _capture(self, *, devices: bool = False) -> rng.State:
        generators = {path: rng.as_bytes(generator.get_state()) for path, generator in self._generators()}
        return {**rng.capture(devices=devices), "generators": generators}

    def _restore(self, state: rng.State | None) -> None:
        if state is not None:
            rng.restore(state)
            for path, generator in self._generators():
                if path in state["generators"]:
                    generator.set_state(rng.as_tensor(state["generators"][path]))

    def request(self, index: Any) -> FetchRequest:
        number, self.requested = self.requested, self.requested + 1
        # An index may be any object, and only numbers are sure to be the same in another process.
        with suppress(TypeError, OverflowError):
            rows = array("q", index if type(index) in (list, tuple) else [index])
            self.orders.append((number, zlib.crc32(rows, self.orders[-1][1] if self.orders else 0)))
        if self.resumed is None or self.loader is None:
            return FetchRequest(index, False, {})
        states = self.resumed["workers"] if number < self.loader.num_workers else {}
        if number in self.resumed["ahead"]:
            states = {MAIN_PROCESS: self.resumed["ahead"][number]}
        return FetchRequest(index, number < self.resumed["used"], states)

    def receive(self, fetcher: int, state: rng.State | None) -> None:
        if state is not None:
            self.states[fetcher] = [*self.states.get(fetcher, [])[-KEPT_STATES:], (self.received, state)]
        self.received += 1

    def position(self, used: int) -> dict[str, Any]:
        """All that a resume needs, `used` batches into the epoch."""
        earlier = {worker: [it for number, it in states if number < used] for worker, states in self.states.items()}
        return {
            "used": used,
            "marks": self.marks,
            "selection": self.selection,
            "now": self._capture(devices=True),
            "workers": {worker: states[-1] for worker, states in earlier.items() if states and worker != MAIN_PROCESS},
            "ahead": {number: state for number, state in self.states.get(MAIN_PROCESS, []) if number >= used},
            "persistent": [
                *_were_persistent,
                *(fingerprint(loader) for loader in _persistent if loader._iterator is not None),
            ],
            "other_workers": persistent_workers.capture(),
            "order": dict(self.orders).get(used - 1),
            "state": {"start": self.state_at_start, "now": self.state.capture()},
        }

    def resume(self, position: dict[str, Any]) -> None:
        """Call it before the epoch starts, and `replay` once its iterator exists."""
        self.resumed = position
        self.states = {worker: [(BEFORE_EPOCH, state)] for worker, state in position["workers"].items()}
        _were_persistent[:] = position["persistent"]
        persistent_workers.restore(position.get("other_workers", []))
        if not self._is_resuming_epoch():
            self._restore_state()

    def _restore_state(self) -> None:
        if self.resumed is not None and (saved := self.resumed.pop("state", None)):
            self.state.restore(saved["now"])

    @contextmanager
    def as_when_saved(self, *, ends_epoch: bool) -> Iterator[None]:
        """Restores the saved random state, to finish an interrupted evaluation.

        The resume continues from the random state that the block leaves.
        """
        assert self.resumed is not None
        if ends_epoch:
            self._restore_state()
        self._restore(self.resumed["now"])
        yield
        self.resumed["now"] = self._capture(devices=True)

    def skip_to_next_epoch(self) -> None:
        """Call it if the save came at the end of an epoch. Only persistent workers carry state into the next one."""
        assert self.resumed is not None
        persists = self.loader is not None and self.loader.persistent_workers
        self.resumed.update(used=0, marks={}, ahead={}, now=None, order=None)
        self.resumed["workers"] = self.resumed["workers"] if persists else {}

    def replay(self, batches: Iterator[object]) -> bool:
        """Skips the used batches. Returns whether they had the same rows as before, as far as can be told."""
        if self.resumed is None or self.resumed.get("replayed"):
            return True
        for _ in range(self.resumed["used"]):
            next(batches, None)
        self._restore_state()
        self._restore(self.resumed["now"])
        self.resumed["replayed"] = True
        orders = self.resumed.get("order"), dict(self.orders).get(self.resumed["used"] - 1)
        return None in orders or orders[0] == orders[1]

    def inexact_reasons(self) -> Iterator[str]:
        if self.loader is None:
            yield (
                "its data is not one plain, indexed DataLoader, so the epoch's used batches are read again and "
                "discarded; that is exact unless the data is drawn at random as it is read"
            )


def _is_plain(loader: Any) -> bool:
    data = sys.modules["torch.utils.data"]
    if type(loader) is not data.DataLoader or isinstance(loader.dataset, data.IterableDataset):
        return False
    # A worker that is not forked understands a `FetchRequest` only if it too gets the agent.
    agent = os.path.dirname(DIRECTORY)
    has_agent = agent == os.environ.get("MEMWARDEN_AGENT") and link.RESCUE_STATE_VARIABLE in os.environ
    context = loader.multiprocessing_context or sys.modules["multiprocessing"]
    method = context.get_start_method(allow_none=True) or sys.modules["multiprocessing"].get_all_start_methods()[0]
    return bool(getattr(loader, "in_order", True)) and (has_agent or method == "fork" or loader.num_workers == 0)


def _tracker_of(iterator: Any) -> LoaderTracker | None:
    return iterator.__dict__.get("_memwarden_tracker")  # type: ignore[no-any-return]


def install(module: ModuleType) -> None:
    base, fetcher = module._BaseDataLoaderIter, module._utils.fetch._MapDatasetFetcher

    @around(module.DataLoader, "__iter__", required=True)
    def _(start: Any, loader: Any) -> Any:
        if _active is not None and _active.gives_no_batches and any(it is loader for it in _active.loaders):
            return iter(())
        if _active is not None and _active.loader is loader and _active.follows_iterators:
            _active.new_epoch()
        return start(loader)

    @around(base, "__init__", required=True)
    def _(make: Any, iterator: Any, loader: Any) -> None:
        before, is_persistent = None, loader.persistent_workers
        if is_persistent and loader not in _persistent:
            _persistent.add(loader)
            if _were_persistent and fingerprint(loader) in _were_persistent:
                _were_persistent.remove(fingerprint(loader))
                before = rng.capture(), loader.generator and loader.generator.get_state()
        make(iterator, loader)
        # Starting workers draws their seed. An uninterrupted job would not start them now, so the draw is undone.
        if before is not None:
            rng.restore(before[0])
            iterator._memwarden_seeds = before[0]["seeds"]
            if loader.generator is not None:
                loader.generator.set_state(before[1])
        # Persistent workers have one iterator, whoever starts it.
        if _active is not None and _active.loader is loader and (_active.follows_iterators or is_persistent):
            iterator._memwarden_tracker = _active
        # A training loader that is read again from the epoch's start must not begin with a later state.
        elif is_persistent and not (_active is not None and any(it is loader for it in _active.loaders)):
            persistent_workers.before_start(loader, iterator._base_seed)

    @around(base, "_next_index", required=True)
    def _(next_index: Any, iterator: Any) -> Any:
        if (tracker := _tracker_of(iterator)) is None:
            return next_index(iterator)
        if "first index" not in tracker.marks:
            tracker.mark("first index")
        return tracker.request(next_index(iterator))

    def fetch_untracked(fetch: Any, self: Any, index: Any) -> Any:
        batch = fetch(self, index)
        persistent_workers.after_fetch()
        return batch

    around(module._utils.fetch._IterableDatasetFetcher, "fetch")(fetch_untracked)

    @around(fetcher, "fetch", required=True)
    def _(fetch: Any, self: Any, request: Any) -> Any:
        if type(request) is not FetchRequest:
            return fetch_untracked(fetch, self, request)
        _follow_generators_in_worker(self.dataset, self.collate_fn)
        worker = module._utils.worker.get_worker_info()
        who = MAIN_PROCESS if worker is None else worker.id
        if who in request.states:
            rng.restore(request.states[who])
        before = rng.capture() if who == MAIN_PROCESS and not request.skip else None
        batch = () if request.skip else fetch(self, request.index)
        return batch, _FetchState(who, before if who == MAIN_PROCESS else rng.capture())

    def unwrap_batch(next_batch: Any, iterator: Any) -> Any:
        if (tracker := _tracker_of(iterator)) is None:
            return next_batch(iterator)
        batch, fetched = next_batch(iterator)
        tracker.receive(fetched.fetcher, fetched.state)
        return batch

    batches.source = unwrap_batch
    call_before(module._MultiProcessingDataLoaderIter, "_reset", _on_workers_started)
    for kind in (fetcher, module._utils.fetch._IterableDatasetFetcher):
        call_before(kind, "__init__", _on_fetcher_created)


class _FetchState:
    """Comes back with a batch. Not a container, so that pinning the batch's memory does not walk through it."""

    def __init__(self, fetcher: int, state: rng.State | None) -> None:
        self.fetcher, self.state = fetcher, state


def _on_workers_started(iterator: Any, *_: object) -> None:
    # Each fork has drawn a seed. An uninterrupted job would not draw those now, so the draws are undone.
    if before := vars(iterator).pop("_memwarden_seeds", None):
        seeds.restore(*before)
    if rescue_state.has(rescue_state.saver(os.getpid())):
        _terminate_with_sigkill(iterator)


def _on_fetcher_created(_: object, dataset: Any = None, __: object = None, collate: Any = None, *___: object) -> None:
    if sys.modules["torch.utils.data"].get_worker_info() is not None:
        sigterm.ignore_in_worker()
        # A persistent worker makes a new fetcher for each pass.
        if _prepared_worker != os.getpid() and persistent_workers.in_new_worker():
            _follow_generators_in_worker(dataset, collate)
            persistent_workers.restore_in_worker()


def _follow_generators_in_worker(dataset: Any, collate: Any) -> None:
    """Finds a worker's generators. It has its own copy of each, and its `worker_init_fn` may have made more."""
    global _prepared_worker
    if _prepared_worker != os.getpid() and sys.modules["torch.utils.data"].get_worker_info() is not None:
        _prepared_worker = os.getpid()
        rng.forget_own()
        starts = {"dataset": dataset, "collator": collate, **owners.script_modules()}
        rng.follow(owners.find(starts, max_objects=MAX_OBJECTS_IN_WORKER))


def _terminate_with_sigkill(iterator: Any) -> None:
    """Makes `terminate` end workers that ignore SIGTERM. PyTorch's own handler is as abrupt: it calls `_exit`."""
    signal_handling = sys.modules["torch.utils.data._utils.signal_handling"]
    reference = weakref.ref(iterator)

    def terminator(pid: int) -> Any:
        def terminate() -> None:
            # PyTorch raises when a worker that it watches dies of a signal.
            if (owner := reference()) is not None and owner._worker_pids_set:
                signal_handling._remove_worker_pids(id(owner))
                owner._worker_pids_set = False
            try:
                if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                    os.kill(pid, signal.SIGKILL)
            except ChildProcessError:
                return

        return terminate

    for worker in iterator._workers:
        worker._popen.terminate = terminator(worker.pid)
