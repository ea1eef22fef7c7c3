"""Saving a Trainer whose state is sharded over its ranks.

The Trainer's own save gathers that state, which takes far more memory than is left. If one rank fails during it, the
others wait in a collective forever. So a save is made only where each rank can write its own shards, with no
collective.
"""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ..core.patching import patched

# The Trainer recognizes an FSDP checkpoint only if it has directories whose names begin like these.
MODEL, OPTIMIZER = "pytorch_model_fsdp_shards", "optimizer_shards"
# The functions of accelerate that the Trainer calls, and where each one's files go.
FUNCTIONS = {
    "save_fsdp_model": MODEL,
    "load_fsdp_model": MODEL,
    "save_fsdp_optimizer": OPTIMIZER,
    "load_fsdp_optimizer": OPTIMIZER,
}


def why_unsafe(trainer: Any) -> str | None:
    module, advice = sys.modules["transformers.trainer"], "can run out of memory or hang; keep `save_steps` low"
    if trainer.is_deepspeed_enabled:
        return f"DeepSpeed's save gathers state and waits for every rank, so near a limit it {advice}"
    if not trainer.is_fsdp_enabled:
        is_sharded = any(type(it).__name__ == "DTensor" for it in trainer.model.parameters())
        if is_sharded or getattr(trainer, "is_fsdp_xla_enabled", False):
            return f"its weights are sharded and the Trainer's save gathers them, so near a limit it {advice}"
    elif not getattr(trainer.accelerator, "is_fsdp2", False):
        return f"FSDP1's save gathers across ranks, so near a limit it {advice}, or use FSDP2"
    elif not all("use_dcp" in inspect.signature(getattr(module, name, abs)).parameters for name in FUNCTIONS):
        return f"this accelerate saves FSDP2 with collectives, so near a limit it {advice}, or upgrade accelerate"
    return None


def _in_folder(function: Callable[..., Any], folder: str, *args: Any, **kwargs: Any) -> Any:
    return function(*args[:-1], os.path.join(args[-1], folder), **{**kwargs, "use_dcp": False})


@contextmanager
def by_rank(trainer: Any) -> Iterator[None]:
    """Under FSDP2, each rank writes or reads only its own shards, whatever kind of state dict the job chose."""
    with ExitStack() as undo:
        if trainer.is_fsdp_enabled:
            module, fsdp = sys.modules["transformers.trainer"], sys.modules["torch.distributed.fsdp"]
            kind, settings = fsdp.StateDictType.SHARDED_STATE_DICT, fsdp.ShardedStateDictConfig(offload_to_cpu=False)
            plugin = trainer.accelerator.state.fsdp_plugin
            undo.enter_context(patched(plugin, state_dict_type=kind, state_dict_config=settings))
            functions = {name: partial(_in_folder, getattr(module, name), it) for name, it in FUNCTIONS.items()}
            undo.enter_context(patched(module, **functions))
        yield


def load_by_rank(trainer: Any, checkpoint: str, undo: ExitStack) -> None:
    """Makes the Trainer load a save that was written by rank. Earlier releases saved in the job's own format."""
    if os.path.isdir(os.path.join(checkpoint, MODEL)):
        for name in ("_load_from_checkpoint", "_load_optimizer_and_scheduler"):
            undo.enter_context(patched(trainer, **{name: by_rank(trainer)(getattr(trainer, name))}))
