"""What rescue saves besides the trainer's checkpoint: the script's own state, and its position in the data."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import contents, data_check, owners, report, rng, script_state
from .dataloader import LoaderTracker
from .script_state import ScriptState, Snapshot
from .training import Training

# Sampling a new loader's data, and each snapshot before an evaluation, may take this share of the time.
TIME_SHARE = 0.02
# Sampling may take this long in addition to that share.
FREE_SAMPLING_S = 3.0
# A snapshot that is quicker than this is always taken.
QUICK_SNAPSHOT_S = 0.25


class Script:
    def __init__(self, session: Training, parts: Callable[[], tuple[dict[str, Any], dict[str, Any]]]) -> None:
        """`parts` gives the objects that may lead to the script's state, and those that the trainer restores.

        Call it before the trainer has called any hook.
        """
        self.session, self.parts = session, parts
        self.tracker: LoaderTracker | None = None
        self.state: ScriptState | None = None
        self.saved = session.rank_state() if session.resume else None
        # What a resume has yet to apply, or to apply again after the trainer has repeated a hook.
        self.snapshot: Snapshot | None = None
        if self.saved and self.saved.get("has_script_state"):
            stored = sys.modules["torch"].load(self._path(session.resume), "cpu", weights_only=False, mmap=True)
            self.snapshot, self.saved["data"]["state"] = stored["script"], stored["data"]
        self._older_arrays = script_state.arrays_held(found := self._find())
        rng.follow(found)
        self._changed_once: set[tuple[int, str]] = set()
        self._sample: data_check.Sample | None = None
        self._began, self._sampling_s, self._next_snapshot = time.monotonic(), 0.0, 0.0

    def _path(self, directory: str | None) -> str:
        return f"{directory}/memwarden-script-{self.session.ranks.rank}.pt"

    def _find(self) -> list[owners.Owner]:
        starts, given = self.parts()
        data = [it.reference() for it in self.tracker.state.owners.values()] if self.tracker else []
        return owners.find(starts | owners.script_modules(), [*given.values(), *data], starts["model"])

    def follow_data(self, source: Any, advance: Callable[[], object], *, can_check: bool = True) -> LoaderTracker:
        """Call it with each new training loader, before that has started. It stops a resume whose data has changed."""
        starts, given = self.parts()
        others = {**starts, **given}
        self.tracker = tracker = LoaderTracker(source, others)
        began, saved = time.monotonic(), self.saved.get("sample") if self.saved else None
        has_time = self._sampling_s < FREE_SAMPLING_S + TIME_SHARE * (began - self._began)
        trainer = data_check.Trainer(starts["model"], advance)
        self._sample = data_check.take(tracker.loaders, trainer, saved) if can_check and has_time else None
        self._sampling_s += time.monotonic() - began
        if self.saved:
            self._check_data(self.saved, saved, self._sample)
        return tracker

    def _check_data(
        self, saved: dict[str, Any], before: data_check.Sample | None, now: data_check.Sample | None
    ) -> None:
        assert self.tracker is not None
        difference = data_check.difference(before, now) if before and now else None
        if now and saved["data"].get("selection", self.tracker.selection) != self.tracker.selection:
            difference = "its split now selects different rows"
        self.session.stop_if_data_differs(difference)
        if not (difference or (before and now and data_check.is_conclusive(before, now))):
            report.note("memwarden can't tell whether the resumed job has the same training data as before")

    @contextmanager
    def not_repeated(self) -> Iterator[None]:
        """For code that runs before training in the first attempt only, so that what it changes must be saved."""
        before = script_state.signatures(found := self._find())
        yield
        self._changed_once |= {key for key, it in script_state.signatures(found).items() if before.get(key) != it}

    def begin(self) -> None:
        """Call it once the hooks for the start of training have run."""
        starts, given = self.parts()
        found = self._find()
        rng.follow(found)
        if self.tracker is not None:
            given |= {repr(path): it.reference() for path, it in self.tracker.state.owners.items()}
        self.state = ScriptState(found, given, starts["model"], self._older_arrays)
        changed = {
            (it.path, name) for it in found for name in it.state() if (id(it.reference()), name) in self._changed_once
        }
        self.state.always |= changed
        if self.snapshot is not None:
            self.state.restore(self.snapshot)

    @contextmanager
    def repeating_hooks(self, optimizers: list[Any], load_weights: Callable[[], object]) -> Iterator[None]:
        """A resume calls hooks that had run before the save. What they do to saved state must not be done twice."""
        model = self.parts()[0]["model"]
        weights, scalars = contents.version_of_weights(model), self.state and self.state.scalars()
        groups = [group for it in optimizers for group in getattr(it, "param_groups", ())]
        settings = [{name: it for name, it in group.items() if type(it) in (float, tuple)} for group in groups]
        trained = [(it, it.requires_grad) for it in model.parameters()]
        yield
        # What the hooks freeze before the script's state is restored is part of the set-up, and stays frozen.
        for parameter, requires_grad in trained if self.snapshot is not None and self.state is not None else ():
            parameter.requires_grad_(requires_grad)
        for group, before in zip(groups, settings, strict=True):
            group.update(before)
        if contents.version_of_weights(model) != weights:
            load_weights()
        if self.state is not None and self.snapshot is not None:
            self.state.restore_scalars(scalars or {})
            self.state.restore(self.snapshot)

    def after_resumed_evaluation(self) -> None:
        if self.state is not None and self.snapshot is not None:
            self.snapshot = self.state.capture()

    def end_resume(self, batches: Iterator[object]) -> None:
        """Skips the batches that the epoch had used."""
        assert self.tracker is not None
        has_same_order = self.tracker.replay(batches)
        self.session.stop_if_data_differs(None if has_same_order else "its sampler gives the rows in another order")
        self.saved = self.snapshot = None

    def capture(self, used: int) -> dict[str, Any]:
        """All that a save holds of this moment, `used` batches into the epoch."""
        assert self.tracker is not None and self.state is not None
        return {"data": self.tracker.position(used), "script": self.state.capture(), "sample": self._sample}

    def capture_before_evaluation(self, used: int) -> dict[str, Any] | None:
        """Most evaluations lead to no save, so a slow capture is not made for each."""
        if (began := time.monotonic()) < self._next_snapshot:
            return None
        captured, seconds = self.capture(used), time.monotonic() - began
        self._next_snapshot = began + seconds / TIME_SHARE * (seconds > QUICK_SNAPSHOT_S)
        return captured

    def write(self, directory: str, captured: dict[str, Any]) -> dict[str, Any]:
        """Writes the part that may be large, and gives the rest, for the rank's own file."""
        data = dict(captured["data"])
        stored = {"script": captured["script"], "data": data.pop("state")}
        script_state.tell_what_is_left_out(stored["script"])
        script_state.tell_what_is_left_out(stored["data"]["now"])
        sys.modules["torch"].save(stored, self._path(directory), pickle_protocol=4)
        return {"data": data, "sample": captured["sample"], "has_script_state": True}

    def close(self) -> None:
        if self.tracker is not None:
            self.tracker.close()
        rng.forget_own()
