"""Which of a job's ranks really run. Only those that may differ do, and the others leave at once.

Each rank that runs stands alone, and takes its peers' tensors to be like its own. `collectives.py` passes on the
small values on which ranks have to agree.
"""

from __future__ import annotations

import os
import socket
import sys
from typing import Any

from ..core.hooks import REHEARSAL, Hook
from ..core.patching import around
from . import findings

# How launchers give the number of ranks on a node.
LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")
# The number of nodes, where torchrun is made to start one node of several.
NODES_VARIABLE = "MEMWARDEN_REHEARSAL_NODES"
# A process that has been given its rank passes that on to its children.
JOINED_VARIABLE = "MEMWARDEN_REHEARSAL_RANK"


def world_size() -> int:
    distributed = sys.modules.get("torch.distributed")
    is_started = distributed is not None and distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_world_size()) if distributed and is_started else 1


def _local_size(world: int) -> int:
    given = next((int(os.environ[it]) for it in LOCAL_SIZE_VARIABLES if it in os.environ), 0)
    return min(given or findings.devices or world, world)


def running(world: int) -> list[int]:
    """Rank 0 does more than the others in most jobs, and the last stands for the rest.

    Only torchrun is made to start a rank of another node. Under other launchers it is the last on the first node.
    """
    if chosen := [it for it in findings.plan["ranks"] if it < world]:
        return chosen
    return sorted({0, (world if NODES_VARIABLE in os.environ else _local_size(world)) - 1})


def join(rank: int, world: int) -> None:
    if rank not in running(world):
        os._exit(0)
    if os.environ.get(JOINED_VARIABLE) != str(rank):
        os.environ[JOINED_VARIABLE] = str(rank)
        place = {"rank": rank, "world": world, "local": _local_size(world), "launcher": os.getppid()}
        findings.tell({"rank": place})  # type: ignore[typeddict-item]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _patch_torchrun(module: Any) -> None:
    """torchrun and `accelerate launch` both come here, and would wait for the other nodes."""

    @around(module, "launch_agent", required=True)
    def _(launch: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        os.environ[NODES_VARIABLE] = str(config.max_nodes)
        config.min_nodes = config.max_nodes = 1
        config.rdzv_backend, config.rdzv_endpoint = "static", f"127.0.0.1:{_free_port()}"
        config.rdzv_configs, config.max_restarts, config.local_addr = {"rank": 0}, 0, None
        return launch(config, *args, **kwargs)


def start() -> None:
    """Joins the rank that a launcher gave in the environment. `groups.py` handles ranks that are given otherwise."""
    variables = os.environ
    if JOINED_VARIABLE in variables or not all(variables.get(it, "").isdigit() for it in ("LOCAL_RANK", "WORLD_SIZE")):
        return
    rank, world = int(variables.get("RANK", variables["LOCAL_RANK"])), int(variables["WORLD_SIZE"])
    if (nodes := int(variables.get(NODES_VARIABLE, 1))) > 1:
        local, world = world, world * nodes
        variables.update(WORLD_SIZE=str(world), ROLE_WORLD_SIZE=str(world), GROUP_WORLD_SIZE=str(nodes))
        chosen = running(world)
        if len(chosen) > local:
            words = f"{len(chosen)} of its ranks depend on each other, and one node can rehearse only {local}"
            findings.stop({"cannot_tell": words})
        # Each takes the device that it would have on its own node, unless two would share one.
        by_device = {it % local: it for it in chosen}
        rank = (by_device if len(by_device) == len(chosen) else dict(enumerate(chosen))).get(rank, -1)
        variables.update(RANK=str(rank), ROLE_RANK=str(rank), GROUP_RANK=str(rank // local))
    if world > 1:
        join(rank, world)


HOOKS = (Hook(REHEARSAL, "torch.distributed.launcher.api", _patch_torchrun),)
