"""This process's rank in the job, and its output."""

import contextlib
import os
import sys

# Launchers' variables come before the scheduler's, since every rank of torchrun inherits one SLURM_PROCID.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")


def global_rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    for name in _RANK_VARIABLES:
        if (value := os.environ.get(name, "").strip()).isdecimal():
            return int(value)
    # Lightning's own launcher sets only these, which is enough to tell rank 0 from the rest.
    parts = (os.environ.get(name, "") for name in ("LOCAL_RANK", "NODE_RANK"))
    return sum(int(part) for part in parts if part.isdecimal())


def print_lines(*lines: str) -> None:
    """One write, so that ranks don't interleave. A closed or full output is no reason to stop training."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.write("".join(f"{line}\n" for line in lines))
        sys.stdout.flush()
