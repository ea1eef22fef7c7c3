"""What a process's tensors on a device are for: parameters, gradients or an optimizer's state."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..census import storages
from ..core.hooks import OPTIMIZER_WRAPPERS
from ..core.listing import tracked_objects
from ..progress import steps

if TYPE_CHECKING:
    from ..core.protocol import Roles


def _subclass_ids(kind: type) -> set[int]:
    return {id(kind)}.union(*map(_subclass_ids, type.__subclasses__(kind)))


def measure(torch: Any, pool: str) -> tuple[Roles, set[int]]:
    """The bytes in each role, and the addresses of the storages that were counted."""
    module_kinds, optimizer_kinds = _subclass_ids(torch.nn.Module), _subclass_ids(torch.optim.Optimizer)
    wrappers = [(_subclass_ids(kind), pair) for kind, pair in OPTIMIZER_WRAPPERS.items()]
    kinds, base = module_kinds.union(optimizer_kinds, *(ids for ids, _ in wrappers)), torch.Tensor.__base__
    owners = [it for it in tracked_objects() if id(type(it)) in kinds]
    known: set[int] = set()

    def tensors(values: Any) -> list[Any]:
        return [value for value in list(values) if issubclass(type(value), base)]

    def count_bytes(values: list[Any]) -> int:
        total = 0
        for tensor in tensors(values):
            # A sharded tensor wraps the part that is here.
            with suppress(AttributeError):
                tensor = object.__getattribute__(tensor, "_local_tensor")
            with suppress(RuntimeError):
                storage = base.untyped_storage(tensor)
                if storages.pool_of(tensor, base) == pool and storage.data_ptr() not in known:
                    known.add(storage.data_ptr())
                    total += storage.nbytes()
        return total

    parameters, optimized, state, modes = [], [], [], set()
    has_checkpointing = False
    for owner in owners:
        members = object.__getattribute__(owner, "__dict__")
        if id(type(owner)) in module_kinds:
            has_checkpointing |= members.get("gradient_checkpointing") is True
            own = tensors(members.get("_parameters", {}).values())
            parameters += own + tensors(members.get("_buffers", {}).values())
            if any(map(base.requires_grad.__get__, own)):
                modes.add(members.get("training") is True)
        elif isinstance(members.get("state"), dict):
            optimized += [it for group in members.get("param_groups", ()) for it in tensors(group.get("params", ()))]
            state += [it for entry in list(members["state"].values()) if type(entry) is dict for it in entry.values()]
    gradients = [base.grad.__get__(it) for it in parameters + optimized if base.is_leaf.__get__(it)]
    by_role = {"parameters": list(parameters), "gradients": gradients, "optimizer_state": state}
    for ids, pair in wrappers:
        for role, tensor in pair([it for it in owners if id(type(it)) in ids], parameters):
            by_role[role].append(tensor)
    sizes = {role: count_bytes(values) for role, values in by_role.items()}
    # A model is being trained if it has taken steps in `eval()` mode, or if it has an optimizer and no step yet.
    is_evaluating = steps.count.evaluating_since == steps.count.step or not (optimized or steps.count.step)
    roles: Roles = {
        # A tensor that an optimizer updates, and that has no other role, is a parameter outside any module.
        "parameters": sizes["parameters"] + count_bytes(optimized),
        "gradients": sizes["gradients"],
        "optimizer_state": sizes["optimizer_state"],
        "evaluating_with_gradients": is_evaluating and modes == {False} and torch.is_grad_enabled(),
        "is_inference": not torch.is_grad_enabled() and (not optimized or modes == {False}),
        "has_checkpointing": has_checkpointing,
    }
    return roles, known
