"""Coalescing a sparse tensor on the device. Its kernel does not run, so its count of indices would be garbage."""

from __future__ import annotations

from typing import Any

import torch

from . import guesses, values

COALESCE = "aten::_coalesce"
# For each stored element the kernel has a flat index, a position and an offset, and a sort's copy of the first two.
SCRATCH_BYTES = 5 * 8


def coalesce(tensor: Any) -> Any:
    """Where the indices are unknown, none is taken to repeat, which takes the most memory."""
    indices, stored = tensor._indices(), tensor._values()
    scratch = torch.empty(SCRATCH_BYTES * len(stored), dtype=torch.uint8, device=stored.device)
    if (known := values.state(indices)) == values.UNKNOWN:
        count = len(stored) if guesses.selects_all() else min(len(stored), 1)
        distinct = indices.new_empty((len(indices), count))
    else:
        marks, shape = torch.ones(len(stored), dtype=torch.bool, device=values.CPU), tensor.shape[: len(indices)]
        on_host = torch.sparse_coo_tensor(values.on_host(indices), marks, shape, check_invariants=False)
        distinct = values.upload(on_host.coalesce()._indices(), stored.device, known)
    sums = stored.new_empty((distinct.shape[1], *stored.shape[1:]))
    del scratch
    return torch.sparse_coo_tensor(distinct, sums, tensor.shape, is_coalesced=True, check_invariants=False)
