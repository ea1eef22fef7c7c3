"""DeepSpeed: its engine's steps, and the flat buffers that it keeps a model's state in."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ..core import link
from ..core.hooks import EVIDENCE, OPTIMIZER_WRAPPERS, REHEARSAL, STEPS, Hook
from ..core.patching import around
from ..progress.steps import count
from .pytorch import on_optimizer_step

TRAINER_MODULES: tuple[str, ...] = ()
# Attributes of its ZeRO, bf16 and fp16 optimizers. Full-precision copies of the weights are an optimizer's state.
ATTRIBUTES = {
    "parameters": ("bit16_groups_flat", "fp16_partitioned_groups_flat"),
    "gradients": (
        *("averaged_gradients", "all_grad_tensors", "grads_in_partition", "ipg_buckets", "ipg_buffer"),
        *("grad_partitions_flat_buffer", "grad_partitions_flat_buffers", "fp32_groups_gradients_flat"),
    ),
    "optimizer_state": (
        *("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat"),
        *("fp32_groups_flat_partition", "fp32_groups_flat", "fp32_groups"),
    ),
}
# Under ZeRO-3 a parameter is empty, and has its shard here. ZeRO-1 may accumulate a gradient beside `grad`.
PARAMETER_ATTRIBUTES = {"ds_tensor": "parameters", "grad_accum": "gradients"}
# Those roles, as a rehearsal's bill names them.
USES: dict[str, Any] = {"parameters": "parameters", "gradients": "gradients", "optimizer_state": "optimizer"}


def _hook_steps(module: ModuleType) -> None:
    """ZeRO steps the job's optimizer once for each group of parameters, so the engine is counted in its place."""
    on_step = link.guarded(on_optimizer_step)

    @around(module.DeepSpeedEngine, "_take_model_step")
    def _(original: Any, engine: object, *args: Any, **kwargs: Any) -> Any:
        is_counted, count.trainer_counts = count.trainer_counts, True
        try:
            result = original(engine, *args, **kwargs)
        finally:
            count.trainer_counts = is_counted
        if not is_counted:
            on_step(engine)
        return result


def _flattened(value: Any) -> Iterator[Any]:
    kind = type(value)
    if issubclass(kind, (list, dict)):
        for item in list(dict.values(value) if issubclass(kind, dict) else list.__iter__(value)):
            yield from _flattened(item)
    elif kind.__name__.startswith("IPGBucket"):
        yield from _flattened(vars(value).get("buffer"))
    else:
        yield value


def _tensors_by_role(optimizers: list[Any], parameters: list[Any]) -> Iterator[tuple[str, Any]]:
    for optimizer in optimizers:
        for role, names in ATTRIBUTES.items():
            yield from ((role, it) for name in names for it in _flattened(vars(optimizer).get(name)))
    for parameter in parameters:
        yield from ((role, vars(parameter).get(name)) for name, role in PARAMETER_ATTRIBUTES.items())


def _hook_roles(module: ModuleType) -> None:
    if base := getattr(module, "DeepSpeedOptimizer", None):
        OPTIMIZER_WRAPPERS[base] = _tensors_by_role


def _rehearse_engine(module: ModuleType) -> None:
    from ..rehearsal import bill, optimizers

    @around(module.DeepSpeedEngine, "_take_model_step")
    def _(step: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        with optimizers.stepping():
            result = step(engine, *args, **kwargs)
        for role, tensor in _tensors_by_role([engine.optimizer], list(engine.module.parameters())):
            bill.name_blocks(USES[role], [tensor])
        optimizers.notice_step()
        return result


def _rehearse_overflow(module: ModuleType) -> None:
    """Accepts every gradient norm. A rehearsal doesn't know the norm's value, but a real one is never negative."""
    around(module, "is_invalid_grad_norm")(lambda *_: False)


HOOKS = (
    Hook(STEPS, "deepspeed.runtime.engine", _hook_steps),
    Hook(EVIDENCE, "deepspeed.runtime.base_optimizer", _hook_roles),
    Hook(REHEARSAL, "deepspeed.runtime.engine", _rehearse_engine),
    Hook(REHEARSAL, "deepspeed.runtime.utils", _rehearse_overflow),
)
