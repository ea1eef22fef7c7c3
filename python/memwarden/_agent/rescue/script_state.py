"""Saving what the script's own code has changed since training began, which is in no trainer's checkpoint.

That means its counters, moving averages, metrics and schedules. The set-up repeats, so the next attempt has the same
objects under the same paths, and is given only the variables that changed. A variable that has grown large is left out,
since it is probably what filled the memory.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..core import link
from . import report
from .owners import SCALARS, WHOLE_STATE, Owner, Path
from .pickling import GIVEN, Known, Reader, TooLarge, Writer
from .values import COLLECTIONS, Look, array_bytes, as_array

# A variable is saved if it grew by no more than 4 MiB plus a quarter of its size. A lone array gets 64 MiB instead.
MAX_GROWTH_BYTES, MAX_GROWTH_SHARE, MAX_ARRAY_GROWTH_BYTES = 4 << 20, 0.25, 64 << 20
# Copies of the weights are saved up to this many bytes a parameter: an average and an optimizer's two moments.
MAX_BYTES_PER_PARAMETER = 13

Key = tuple[Path, str]
# Plain data, as saves store it: `variables`, `arrays`, `left_out` and `requires_grad`.
Snapshot = dict[str, Any]


class Baseline(NamedTuple):
    signature: int = 0
    address: int = 0
    bytes: float = 0


def _without_overrides() -> Any:
    return sys.modules["torch"]._C.DisableTorchFunction()


def arrays_held(found: list[Owner]) -> set[int]:
    with _without_overrides():
        return {id(array) for owner in found for it in owner.state().values() for array in Look(it).arrays}


def signatures(found: list[Owner]) -> dict[tuple[int, str], int]:
    """Returns each variable's signature, keyed by its owner's address and its name."""
    with _without_overrides():
        return {(id(it.reference()), name): Look(value).signature for it in found for name, value in it.state().items()}


def tell_what_is_left_out(snapshot: Snapshot) -> None:
    for _, label, reason in snapshot["left_out"][: report.MAX_VARIABLES]:
        report.note(f"`{label}` is not saved, and starts afresh after a restart: {reason}")


class ScriptState:
    def __init__(
        self, found: list[Owner], given: dict[str, Any], model: Any = None, older_arrays: set[int] | None = None
    ) -> None:
        """`given` are objects that the trainer restores. `older_arrays` were there before it called any hook."""
        self.owners, self.model, self.known = {it.path: it for it in found}, model, Known(model)
        parameters = dict(model.named_parameters()) if model is not None else {}
        self.requires_grad = {name: it.requires_grad for name, it in parameters.items()}
        sized = [it for it in parameters.values() if type(it).__name__ != "UninitializedParameter"]
        self.weight_shapes = {tuple(it.shape) for it in sized if it.ndim > 1}
        self.max_weight_bytes = MAX_BYTES_PER_PARAMETER * sum(it.numel() for it in sized)
        for name, thing in given.items():
            self.known.add((GIVEN, name), [thing])
        for owner in found:
            self.known.add(("owner", owner.path), [owner.reference()])
        self.baselines: dict[Key, Baseline] = {}
        # These are saved even if they stay as they are now, since the next attempt would make them differently.
        self.always: set[Key] = set()
        # These keep the values from the set-up, since they may describe a variable that could not be saved.
        self.unrestored: set[Key] = set()
        with _without_overrides():
            for key, value in self._variables():
                look = Look(value)
                self.baselines[key] = Baseline(look.signature, id(value), look.bytes)
                is_new = older_arrays is not None and any(id(it) not in older_arrays for it in look.arrays)
                # A hook that copies the weights as training starts would copy the resumed ones.
                if is_new and self._are_weights(look.arrays):
                    self.always.add(key)
                self.known.add(("array", *key), look.arrays)
                self.known.add(("object", *key), look.objects)

    def _variables(self) -> Iterator[tuple[Key, Any]]:
        return (((path, name), it) for path, owner in self.owners.items() for name, it in owner.state().items())

    def _are_weights(self, arrays: list[Any]) -> bool:
        sizes = [(tuple(it.shape) in self.weight_shapes, array_bytes(as_array(it))) for it in arrays]
        return 0 < sum(size for _, size in sizes) < 2 * sum(size for is_shaped, size in sizes if is_shaped)

    def capture(self) -> Snapshot:
        writer = Writer(self.known)
        snapshot: Snapshot = {"variables": [], "arrays": writer.arrays, "left_out": [], "requires_grad": {}}
        with _without_overrides():
            for owner in self.owners.values():
                self._capture_owner(owner, writer, snapshot)
        for name, parameter in self.model.named_parameters() if self.model is not None else ():
            if parameter.requires_grad != self.requires_grad.get(name, parameter.requires_grad):
                snapshot["requires_grad"][name] = parameter.requires_grad
        return snapshot

    def _capture_owner(self, owner: Owner, writer: Writer, snapshot: Snapshot) -> None:
        kept, grown, left_out, has_lost_a_collection = {}, {}, {}, False
        for name, value in owner.state().items():
            key, look, is_collection = (owner.path, name), Look(value), issubclass(type(value), COLLECTIONS)
            baseline = self.baselines.get(key, Baseline())
            if look.signature == baseline.signature and key not in self.always:
                continue
            try:
                pickled, arrays = self._pickle(value, look, baseline, writer)
            except TooLarge:
                left_out[name], has_lost_a_collection = "it has grown too large", has_lost_a_collection or is_collection
            except Exception as error:
                link.reraise_if_jobs(error)
                left_out[name] = f"it can't be pickled ({type(error).__name__})"
            else:
                kept[name] = key, pickled, id(value) == baseline.address and name != WHOLE_STATE
                if name != WHOLE_STATE:
                    writer.variables.setdefault(id(value), (key, value))
                if is_collection and look.bytes > baseline.bytes and not self._are_weights(arrays):
                    grown[name] = id(value)
        # Lists that are filled side by side, as of predictions and labels, must stay as long as each other.
        for name, address in grown.items() if has_lost_a_collection else ():
            left_out[name] = "it grew too, and another collection in the same object is too large to save"
            writer.variables.pop(address, None)
            del kept[name]
        snapshot["variables"] += kept.values()
        snapshot["left_out"] += [((owner.path, name), owner.label(name), reason) for name, reason in left_out.items()]

    def _pickle(self, value: Any, look: Look, baseline: Baseline, writer: Writer) -> tuple[bytes, list[Any]]:
        growth = MAX_GROWTH_BYTES if as_array(value) is None else MAX_ARRAY_GROWTH_BYTES

        def max_bytes(arrays: list[Any]) -> float:
            return baseline.bytes * (1 + MAX_GROWTH_SHARE) + growth + self.max_weight_bytes * self._are_weights(arrays)

        if look.bytes > max_bytes(look.arrays):
            raise TooLarge
        return writer.pickle(value, max_bytes)

    def restore(self, snapshot: Snapshot, only: Callable[[Path], bool] = lambda _: True) -> None:
        for (path, name), _, _ in snapshot["left_out"]:
            if (owner := self.owners.get(path)) is not None and owner.state().get(name) is None:
                self.unrestored.update((path, other) for other in owner.names_used_with(name))
        with _without_overrides():
            looks = (Look(value) for _, value in self._variables())
            known = self.known.by_name(it for look in looks for it in (*look.arrays, *look.objects))
        reader = Reader(known, snapshot["arrays"], lambda key: self.owners[key[0]].state()[key[1]])
        for key, pickled, is_in_place in (it for it in snapshot["variables"] if only(it[0][0])):
            try:
                self._restore_variable(key, reader.unpickle(pickled), is_in_place)
            except Exception as error:
                link.reraise_if_jobs(error)
                report.inexact_resume(f"`{key[1]}` could not be restored ({type(error).__name__})")
        for name, parameter in self.model.named_parameters() if snapshot["requires_grad"] else ():
            parameter.requires_grad_(snapshot["requires_grad"].get(name, parameter.requires_grad))

    def _restore_variable(self, key: Key, value: Any, is_in_place: bool) -> None:
        owner, name = self.owners[key[0]], key[1]
        if type(value) in SCALARS and key in self.unrestored:
            return report.inexact_resume(
                f"`{owner.label(name)}` starts afresh, since it is used with a variable that was not saved"
            )
        self.always.add(key)
        present: Any = owner.state().get(name, self) if name != WHOLE_STATE else self
        if present is value:
            return
        # Others may refer to the collection, and must see what it now holds.
        if is_in_place and type(present) is type(value) and isinstance(value, (dict, list, set, deque)):
            collection: Any = present
            collection.clear()
            (collection.extend if isinstance(value, (list, deque)) else collection.update)(value)
        else:
            owner.assign(name, value)

    def scalars(self) -> dict[Key, Any]:
        return {key: it for key, it in self._variables() if type(it) in SCALARS and key not in self.unrestored}

    def restore_scalars(self, scalars: dict[Key, Any]) -> None:
        """Restores the variables that are still scalars. One that now holds an object is left as it is."""
        for key, present in self.scalars().items():
            if scalars.get(key, present) is not present:
                self.owners[key[0]].assign(key[1], scalars[key])
