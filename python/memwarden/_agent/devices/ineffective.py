"""Settings that would save memory, are switched on, and have no effect on the work that is under way."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..census import roots

if TYPE_CHECKING:
    from ..core.protocol import Ineffective


def _skips_checkpoints(torch: Any, frame: Any) -> bool:
    """Whether `eval()` mode makes this frame's module skip checkpointing.

    Libraries checkpoint a module only in training mode, though gradients also flow through a frozen one.
    """
    # Some libraries ask only whether gradients are on, so the mode counts only in code that reads it.
    if not {"training", "gradient_checkpointing"} <= set(frame.f_code.co_names):
        return False
    variables, base = dict(roots.locals_of(frame)), torch.Tensor.__base__
    if not issubclass(type(module := variables.get("self")), torch.nn.Module):
        return False
    members = object.__getattribute__(module, "__dict__")
    is_skipped = members.get("gradient_checkpointing") is True and members.get("training") is False
    values = [it for value in variables.values() for it in (value if type(value) is tuple else (value,))]
    return is_skipped and any(issubclass(type(it), base) and base.grad_fn.__get__(it) is not None for it in values)


def _is_past_recompile_limit(torch: Any, frame: Any) -> bool:
    """Whether this frame runs eagerly because its compile cache is full.

    A compiled frame runs code that Dynamo generated, so a frame whose own code has cache entries is eager.
    """
    config = sys.modules.get("torch._dynamo.config")
    entries = getattr(torch._C._dynamo.eval_frame, "_debug_get_cache_entry_list", None)
    if config is None or entries is None or not (count := len(entries(frame.f_code))):
        return False
    return bool(count >= (getattr(config, "recompile_limit", None) or config.cache_size_limit))


def find(frames: Iterable[Any]) -> Ineffective | None:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        for frame in frames:
            if _skips_checkpoints(torch, frame):
                return "checkpointing_in_eval"
            if _is_past_recompile_limit(torch, frame):
                return "recompile_limit"
    return None
