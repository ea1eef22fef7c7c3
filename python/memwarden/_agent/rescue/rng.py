"""The state of the random number generators: those that a script shares with its libraries, and its own."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from . import seeds
from .owners import MAX_FOLLOWED_ITEMS, SCALARS, Owner, has_base

State = dict[str, Any]

# The limit is low because each generator's state is read for every batch.
MAX_OWN_GENERATORS = 128
GENERATOR_CLASSES = (("Random", "random"), ("Generator", "numpy"), ("RandomState", "numpy"), ("Generator", "torch"))

# For each place where the script keeps a generator, a function that gives what is there now.
_own: dict[Any, Callable[[], Any]] = {}


def is_generator(thing: object) -> bool:
    kind: Any = type(thing)
    return kind not in SCALARS and _is_generator_class(kind)


@lru_cache(maxsize=1024)
def _is_generator_class(kind: Any) -> bool:
    return any(has_base(kind, *it) for it in GENERATOR_CLASSES) and not issubclass(kind, random.SystemRandom)


def follow(owners: list[Owner]) -> None:
    """From now on, the state covers the generators that these hold."""
    for owner in owners:
        for name, value in owner.all_variables().items():
            items: dict[int | None, Any] = {None: value}
            if type(value) in (list, tuple, dict) and len(value) <= MAX_FOLLOWED_ITEMS:
                items = dict(enumerate(value.values() if type(value) is dict else value))
            for index, item in items.items():
                if len(_own) < MAX_OWN_GENERATORS and is_generator(item):
                    # A variable may be given a new generator, as for each epoch.
                    find = partial(owner.variable, name) if index is None else partial(lambda it: it, item)
                    _own[owner.path, name, index] = find


def forget_own() -> None:
    _own.clear()


def own_generators() -> dict[Any, Any]:
    found = {place: find() for place, find in _own.items()}
    return {place: it for place, it in found.items() if is_generator(it)}


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return as_bytes(generator.get_state()) if hasattr(generator, "manual_seed") else generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(as_tensor(state) if hasattr(generator, "manual_seed") else state)


def _is_on_host(generator: Any) -> bool:
    return str(getattr(generator, "device", "cpu")) == "cpu"


def capture(*, devices: bool = False) -> State:
    own = {place: _state_of(it) for place, it in own_generators().items() if devices or _is_on_host(it)}
    state: State = {"python": random.getstate(), "seeds": seeds.capture(), "own": own}
    if numpy := sys.modules.get("numpy.random"):
        state["numpy"] = numpy.get_state()
    if torch := sys.modules.get("torch"):
        # Use bytes, since a tensor sent from a worker would take a shared-memory file of its own.
        state["torch"] = as_bytes(torch.get_rng_state())
        for kind in ("cuda", "xpu", "npu") if devices else ():
            if getattr(getattr(torch, kind, None), "is_initialized", bool)():
                # A job that calls `.to(rank)` draws on a device that is not its current one.
                state["devices"] = kind, list(map(as_bytes, getattr(torch, kind).get_rng_state_all()))
    return state


def restore(state: State) -> None:
    for place, generator in own_generators().items():
        if place in state.get("own", ()):
            _set_state(generator, state["own"][place])
    random.setstate(state["python"])
    if "numpy" in state:
        __import__("numpy.random").random.set_state(state["numpy"])
    if "torch" in state:
        __import__("torch").set_rng_state(as_tensor(state["torch"]))
    if "seeds" in state:
        seeds.restore(*state["seeds"])
    if "devices" in state:
        kind, states = state["devices"]
        module = getattr(sys.modules["torch"], kind)
        module.set_rng_state_all(map(as_tensor, states[: module.device_count()]))
    # Older saves hold the state of the current device only.
    if "device" in state:
        kind, data = state["device"]
        getattr(sys.modules["torch"], kind).set_rng_state(as_tensor(data))


def seed_all(seed: int) -> None:
    """Puts every generator on the host in a state that depends on this number alone."""
    random.seed(seed)
    sys.modules["torch"].default_generator.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    seeds.restore(seed, {})
    for generator in filter(_is_on_host, own_generators().values()):
        if bits := getattr(generator, "bit_generator", None):
            bits.state = type(bits)(seed).state
        else:
            getattr(generator, "manual_seed", generator.seed)(seed)


def as_bytes(tensor: Any) -> bytes:
    return bytes(tensor.numpy()) if "numpy" in sys.modules else bytes(tensor.tolist())


def as_tensor(data: bytes) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
