"""Finding the batches of a data set that take most memory."""

from __future__ import annotations

import itertools
import math
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from . import findings, ranks

# The budgets for measuring samples: one while all have the same size, and one once they differ. A sample costs its
# number of elements, or `CALL_COST` for each function call that loads it, whichever is more. The budget is not a time,
# since that would differ from one machine to the next.
ALIKE_BUDGET, BUDGET, CALL_COST = 1 << 26, 1 << 30, 64
# A sampler may have no end.
MAX_DRAWN = 1 << 20
# If more fields than this vary in size, only each field alone and the sum of them all are considered.
MAX_COMBINED_FIELDS = 3


class Survey(NamedTuple):
    # The indices of the batches that may take most. It is empty if all samples are alike.
    longest: list[list[int]]
    # No sample that went unseen is likely to be larger.
    is_conclusive: bool


def size(sample: Any) -> int:
    if isinstance(sample, (str, bytes)):
        return len(sample)
    if isinstance(sample, (list, tuple)) and sample and type(sample[-1]) is type(sample[0]) in (int, float):
        return len(sample)
    if isinstance(getattr(sample, "shape", None), tuple):
        return int(math.prod(sample.shape))
    if hasattr(type(sample), "getbands"):
        return int(sample.width * sample.height)
    return sum(map(size, _fields(sample)))


def _fields(sample: Any) -> list[Any]:
    if isinstance(sample, Mapping):
        return list(sample.values())
    if isinstance(sample, (list, tuple)):
        return list(sample)
    if hasattr(type(sample), "to_dict") and hasattr(type(sample), "num_nodes"):
        return list(sample.to_dict().values())
    return list(vars(sample).values()) if hasattr(sample, "__dataclass_fields__") else []


def _field_sizes(sample: Any) -> list[int]:
    return list(map(size, _fields(sample))) if isinstance(sample, (Mapping, tuple)) else [size(sample)]


def _arrow_sizes(dataset: Any) -> Any:
    """A Hugging Face data set gives every length from its offsets, with no row read."""
    module = sys.modules.get("datasets.arrow_dataset")
    if module is None or type(dataset) is not module.Dataset or dataset.format["type"] == "custom":
        return None
    arrow, compute = sys.modules["pyarrow"], __import__("pyarrow.compute", fromlist=["compute"])
    lists, texts, structs = (
        [it for it in dataset.data.columns if any(is_kind(it.type) for is_kind in kinds)]
        for kinds in (
            (arrow.types.is_list, arrow.types.is_large_list),
            (arrow.types.is_string, arrow.types.is_large_string),
            (arrow.types.is_struct,),
        )
    )
    flat = [it for it in lists if arrow.types.is_primitive(it.type.value_type)]
    if (lists or structs) and not flat:
        return None
    lengths = list(map(compute.list_value_length, flat)) or list(map(compute.binary_length, texts))
    if not lengths:
        return None
    sizes = torch.stack([torch.from_numpy(it.fill_null(0).to_numpy().astype("int64")) for it in lengths], 1)
    return sizes if dataset._indices is None else sizes[dataset._indices.column(0).to_numpy().astype("int64")]


def _calls_to_load(dataset: Any, index: int) -> int:
    """The first load may import modules and open files, so the second is counted."""
    events: list[None] = []
    dataset[index]
    earlier = sys.getprofile()
    sys.setprofile(lambda *_: events.append(None))
    try:
        dataset[index]
    finally:
        sys.setprofile(earlier)
    return len(events) // 2 + 1


def _measure(dataset: Any, indices: list[int]) -> Any:
    """Returns a row of field sizes for each sample, or for the first samples if the budget runs out."""
    if (sizes := _arrow_sizes(dataset)) is not None:
        return sizes[indices]
    rows, cost, are_alike = [], 0, True
    # A list has its samples in memory already.
    min_cost = 0 if type(dataset) is list else CALL_COST * _calls_to_load(dataset, indices[0])
    for index in indices:
        rows.append(_field_sizes(dataset[index]))
        cost += min_cost and max(sum(rows[-1]), min_cost)
        are_alike = are_alike and rows[-1] == rows[0]
        if cost > (ALIKE_BUDGET if are_alike else BUDGET):
            break
    width = max(map(len, rows))
    return torch.tensor([it + [0] * (width - len(it)) for it in rows], device="cpu")


def _criteria(sizes: Any) -> list[Any]:
    """Fields may be padded separately or joined first, so any sum of them may decide a batch's memory."""
    varied: list[Any] = []
    for column in sizes.unbind(1):
        if column.min() != column.max() and not any(torch.equal(column, it) for it in varied):
            varied.append(column)
    counts = range(1, len(varied) + 1) if len(varied) <= MAX_COMBINED_FIELDS else (1, len(varied))
    return [sum(it) for count in counts for it in itertools.combinations(varied, count)]


def _longest(batches: list[list[int]], indices: list[int], criteria: list[Any], is_whole: bool) -> list[list[int]]:
    places = {index: place for place, index in enumerate(indices[: len(criteria[0])])}
    found: list[list[int]] = []
    for criterion in criteria:
        sizes = criterion.tolist()
        found.append(max(batches, key=lambda it: len(it) * max(sizes[places[at]] if at in places else 0 for at in it)))
    # Another epoch or another rank may get the longest samples in a full batch.
    is_shuffled = any(batch != sorted(batch) for batch in batches[:100])
    if (is_shuffled or not is_whole) and len({len(it) for it in batches[:-1]}) <= 1:
        full = max(found[-1], batches[0], key=len)
        tops = list(dict.fromkeys(indices[int(it.argmax())] for it in criteria))
        found = [[*tops[at : at + len(full)], *full][: len(full)] for at in range(0, len(tops), len(full))]
    return [list(it) for it in dict.fromkeys(map(tuple, found))]


def survey(dataset: Any, sampler: Iterator[Any], drawn: list[Any]) -> Survey:
    """Finds the longest batches. Batches that it takes from the sampler are appended to `drawn`."""
    if type(dataset) is torch.utils.data.TensorDataset:
        return Survey([], True)
    try:
        total, count = len(dataset), 0
        while count < min(total, MAX_DRAWN) and (batch := next(sampler, None)) is not None:
            drawn.append(batch)
            count += len(batch)
        if not drawn:
            return Survey([], False)
        batches = [list(map(operator.index, it)) for it in drawn]
        is_whole = ranks.world_size() == 1 and count < MAX_DRAWN
        indices = sorted({it for batch in batches for it in batch}) if is_whole else list(range(total))
        sizes = _measure(dataset, indices)
    except Exception:
        return Survey([], False)
    criteria = _criteria(sizes)
    if len(sizes) < len(indices) and not criteria:
        words = f"longer samples after the first {len(sizes):,} of {len(indices):,}, which were all of one size"
        findings.tell_once({"not_covered": words})
    if not criteria:
        # A custom batch sampler may still vary the number of samples in a batch.
        return Survey([max(batches, key=len)] if len({len(it) for it in batches[:-1]}) > 1 else [], True)
    return Survey(_longest(batches, indices, criteria, is_whole), len(sizes) == len(indices))
