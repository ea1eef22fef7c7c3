"""Pickling one of the script's variables.

Objects that also exist in the next attempt are stored by name. Arrays are kept outside the pickle, so that they are
written without a copy in memory.
"""

from __future__ import annotations

import io
import pickle
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from . import rng
from .owners import SCALARS
from .values import array_bytes, as_array, is_numpy

# A pickle is made in memory, which is short at a save.
MAX_PICKLE_BYTES = 32 << 20
# A snapshot copies arrays up to this many bytes in all. It keeps references to the rest.
MAX_COPIED_BYTES = 32 << 20
# The prefix of the names of objects that the trainer restores.
GIVEN = "given"


class TooLarge(Exception):
    pass


def _itself(thing: Any) -> Any:
    return thing


def _is_tensor(thing: Any) -> bool:
    return issubclass(type(thing), sys.modules["torch"].Tensor)


class Known:
    """Objects that the set-up makes, by names that are the same in each attempt. None of them is kept alive."""

    def __init__(self, model: Any) -> None:
        self.model, self.since = model, time.time()
        self._references: dict[Any, Callable[[], Any]] = {}
        self._names: dict[int, Any] = {}
        # PyTorch refuses to move some tensors that have a weak reference, so tensors are tracked by address alone.
        self._tensor_names: dict[int, Any] = {}

    def add(self, prefix: tuple[Any, ...], things: Iterable[Any]) -> None:
        for index, thing in enumerate(things):
            name = (*prefix, index)
            if _is_tensor(thing):
                self._tensor_names.setdefault(id(thing), name)
                continue
            # Not every object can be referred to weakly.
            with suppress(TypeError):
                self._references[name] = partial(_itself, thing) if rng.is_generator(thing) else weakref.ref(thing)
                self._names.setdefault(id(thing), name)

    def parameters(self) -> dict[Any, Any]:
        return {(GIVEN, name): it for name, it in self.model.named_parameters()} if self.model is not None else {}

    def by_name(self, held: Iterable[Any]) -> dict[Any, Any]:
        """The known objects that still exist. The only tensors included are the model's and those in `held`."""
        tensors = {self.name_of(it): it for it in held if _is_tensor(it)}
        return {name: reference() for name, reference in self._references.items()} | tensors | self.parameters()

    def name_of(self, thing: Any) -> Any:
        if _is_tensor(thing):
            return self._tensor_names.get(id(thing))
        name = self._names.get(id(thing))
        return name if name is not None and self._references[name]() is thing else None


class Writer:
    """Pickles the variables of one snapshot."""

    def __init__(self, known: Known) -> None:
        self.known, self.copied_bytes = known, 0
        self.parameter_names = {id(it): name for name, it in known.parameters().items()}
        self.arrays: list[Any] = []
        # By an object's address: its place in `arrays`, or the variable that holds it. Each entry keeps it alive.
        self.places: dict[int, tuple[int, Any]] = {}
        self.variables: dict[int, tuple[Any, Any]] = {}

    def pickle(self, value: Any, max_bytes: Callable[[list[Any]], float]) -> tuple[bytes, list[Any]]:
        """Returns the pickle, and its arrays that no earlier variable had. `max_bytes(arrays)` limits the new bytes."""
        file, added = io.BytesIO(), dict[int, tuple[int, Any]]()

        def persistent_id(thing: Any) -> Any:
            if file.tell() > MAX_PICKLE_BYTES:
                raise TooLarge
            if type(thing) in SCALARS:
                # A timestamp from before the restart would trip a script's limit on its running time, so it is renewed.
                is_time = thing is value and type(thing) is float and self.known.since <= thing <= time.time()
                return ("now",) if is_time else None
            return self._reference(thing, added)

        type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(persistent_id)})(file, 4).dump(value)
        held = [thing for _, thing in added.values()]
        new_bytes = sum(array_bytes(as_array(it)) for it in held if self.known.name_of(it) is None)
        if file.tell() + new_bytes > max_bytes(held):
            raise TooLarge
        self.arrays += [self._stored(as_array(it)) for it in held]
        self.places.update(added)
        return file.getvalue(), held

    def _reference(self, thing: Any, added: dict[int, tuple[int, Any]]) -> Any:
        name = self.parameter_names.get(id(thing)) or self.known.name_of(thing)
        if as_array(thing) is None or (name and name[0] == GIVEN):
            if name:
                return "known", name
            return ("variable", self.variables[id(thing)][0]) if id(thing) in self.variables else None
        place, _ = self.places.get(id(thing)) or added.setdefault(id(thing), (len(self.arrays) + len(added), thing))
        is_parameter = isinstance(thing, sys.modules["torch"].nn.Parameter)
        device = None if is_numpy(thing) else str(thing.device)
        return "array", place, name, device, thing.requires_grad if is_parameter else None

    def _stored(self, array: Any) -> Any:
        if is_copied := self.copied_bytes + array_bytes(array) <= MAX_COPIED_BYTES:
            self.copied_bytes += array_bytes(array)
        if not is_numpy(array):
            return array.detach().to("cpu", copy=True) if is_copied else array.detach()
        if is_copied:
            return array.copy()
        # `torch.save` would pickle a NumPy array in memory, so convert it if PyTorch has its dtype.
        with suppress(TypeError, ValueError):
            return sys.modules["torch"].from_numpy(array)
        return array


class Reader:
    def __init__(self, known: dict[Any, Any], arrays: list[Any], variable: Callable[[Any], Any]) -> None:
        self.known, self.arrays, self.variable = known, arrays, variable
        self.made: dict[int, Any] = {}

    def unpickle(self, pickled: bytes) -> Any:
        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(self._load)})
        return unpickler(io.BytesIO(pickled)).load()

    def _load(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case ("now",):
                return time.time()
            case ("variable", key):
                return self.variable(key)
            case ("known", name) if (thing := self.known.get(name)) is not None:
                return thing
            case ("array", place, name, device, requires_grad):
                if place not in self.made:
                    present = name and self.known.get(name)
                    self.made[place] = _restored(self.arrays[place], present, device, requires_grad)
                return self.made[place]
        raise LookupError(reference)


def _restored(saved: Any, present: Any, device: str | None, requires_grad: bool | None) -> Any:
    """An array that the set-up has made again is filled in place, since views of it and other names for it exist."""
    torch, target = sys.modules["torch"], as_array(present)
    saved = saved.numpy() if device is None and not is_numpy(saved) else saved
    if target is not None and (target.shape, target.dtype) == (saved.shape, saved.dtype):
        with torch.inference_mode(device is not None and target.is_inference()), torch.no_grad():
            target[...] = saved
        return present
    if device is None:
        return saved.copy()
    tensor = saved.to(device, copy=True)
    return tensor if requires_grad is None else torch.nn.Parameter(tensor, requires_grad)
