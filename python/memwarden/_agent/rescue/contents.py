"""Quick samples of a dataset's rows and a model's weights, taken without running any of their code."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

# Enough for a Subset of a ConcatDataset of datasets that each hold a Compose of transforms.
MAX_DEPTH = 8
# These keep a look at a huge dataset to milliseconds.
MAX_OBJECTS, ITEMS_OF_EACH = 4096, 32
# Attributes that say which rows a dataset has: a Subset's, and those of Hugging Face's datasets.
SELECTIONS = ("indices", "_indices")


def _attributes(thing: object) -> dict[str, Any]:
    try:
        own = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}
    return own if type(own) is dict and not issubclass(type(thing), (ModuleType, FunctionType)) else {}


def _package(thing: object) -> str:
    return str(type(thing).__module__).partition(".")[0]


def _spread(count: int) -> range:
    return range(0, count, count // ITEMS_OF_EACH + 1)


def held_by(root: Any, skip: tuple[type, ...]) -> Iterator[Any]:
    """The root and what it holds, nearest first. Objects of the classes in `skip` are left out, with all below."""
    queue, seen = [(root, 0)], {id(root)}
    for thing, depth in queue:
        yield thing
        below: Any = thing if type(thing) in (list, tuple) else list(_attributes(thing).values())
        if type(thing) is dict:
            below = [value for _, value in zip(range(ITEMS_OF_EACH), thing.values(), strict=False)]
        for index in _spread(len(below)) if below is thing else range(len(below)):
            item = below[index]
            if depth < MAX_DEPTH and len(queue) < MAX_OBJECTS and id(item) not in seen:
                seen.add(id(item))
                queue += [] if issubclass(type(item), skip) else [(item, depth + 1)]


def selection_digest(dataset: object, skip: tuple[type, ...]) -> str:
    """A digest of a sample of each list of row numbers. It changes if the dataset is split differently."""
    digest = hashlib.sha256()
    for attributes in map(_attributes, held_by(dataset, skip)):
        for name in SELECTIONS:
            digest.update(_sample_of_rows(attributes.get(name)).encode())
    return digest.hexdigest()


def _sample_of_rows(rows: Any) -> str:
    if _package(rows) == "datasets" and "table" in _attributes(rows):
        rows = rows.table.column(0)
    elif type(rows) not in (list, tuple, range) and not (type(rows).__name__ in ("ndarray", "Tensor") and rows.ndim):
        return ""
    sample = [rows[index] for index in _spread(len(rows))]
    return repr([len(rows), *(str(it) for it in sample if _is_number(it))])


def _is_number(value: object) -> bool:
    return type(value) is int or _package(value) in ("numpy", "torch", "pyarrow")


def sample_of_weights(model: Any) -> str | None:
    """A sample of the weights, or None if they are sharded.

    It changes if other weights are swapped in, such as a moving average for an evaluation.
    """
    plain = sys.modules["torch"].nn.Parameter
    trained = [it for it in model.parameters() if it.requires_grad]
    if any(type(it) is not plain or not it.numel() for it in trained):
        return None
    chosen = [trained[index].detach() for index in _spread(len(trained))]
    return repr([it[(0,) * (it.ndim - 1)].reshape(-1)[:ITEMS_OF_EACH].tolist() for it in chosen])


def version_of_weights(model: Any) -> object:
    """A value that changes if any parameter is written in place, or if a sampled one is written through `.data`."""
    return [it._version for it in model.parameters()], sample_of_weights(model)
