"""Helpers for the trainers' adapters."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def swapped(owner: object, **values: object) -> Iterator[None]:
    """Sets an object's own attributes for a while."""
    own = vars(owner)
    earlier = {name: own.get(name, _ABSENT) for name in values}
    own.update(values)
    try:
        yield
    finally:
        own.update(earlier)
        for name in [name for name, value in earlier.items() if value is _ABSENT]:
            del own[name]


def weight_bytes(model: Any) -> tuple[int, int, int]:
    """The weights, those of them on a device, and a checkpoint with Adam's two moments."""
    weights = on_device = trained = 0
    for parameter in model.parameters():
        # A lazy module's parameters have no size yet.
        if type(parameter).__name__ != "UninitializedParameter":
            size = parameter.numel() * parameter.element_size()
            weights += size
            on_device += size * (parameter.device.type != "cpu")
            trained += size * parameter.requires_grad
    return weights, on_device, weights + 2 * trained
