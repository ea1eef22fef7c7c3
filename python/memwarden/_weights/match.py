"""Which tensor of a checkpoint goes where in a model."""

import logging
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memwarden._native import Checkpoint
from memwarden._weights.conversions import Conversions, Index, Piece
from memwarden._weights.frameworks import Framework

_log = logging.getLogger("memwarden")


class Slot(NamedTuple):
    """One name of a parameter or buffer, and the attribute that holds it."""

    name: str
    module: Any
    attribute: str
    tensor: Any


@dataclass
class Target:
    """A tensor of the checkpoint and the slots that it fills. With `needs_memory`, they get a new tensor."""

    number: int
    code: str
    slots: list[Slot]
    needs_memory: bool
    tensor: Any = None
    # For experts that are stored one by one: each one's number, dtype and place. `number` and `code` are the first's.
    pieces: list[tuple[int, str, Index]] = field(default_factory=list)

    def sources(self, tensor: Any) -> list[tuple[int, str, Any]]:
        """Each stored tensor, with the part of `tensor` that it fills."""
        parts = [(number, code, tensor.detach()[index]) for number, code, index in self.pieces]
        return parts or [(self.number, self.code, tensor)]


@dataclass
class Match:
    targets: list[Target] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    # Meta buffers that are never saved.
    unsaved: list[Slot] = field(default_factory=list)


def match(
    model: Any,
    checkpoint: Checkpoint,
    library: Framework,
    rename: Callable[[str], str | None] | None,
    path: str | os.PathLike[str],
) -> Match:
    """Pairs names and checks every pair. It changes nothing."""
    slots, unsaved = _slots(model)
    result = Match()
    numbers: dict[str, int] = {}
    stacks: dict[str, dict[Piece, int]] = {}
    prefix, conversions = getattr(model, "base_model_prefix", ""), Conversions(model)

    def slot_named(name: str) -> str | None:
        # Hugging Face saves a base model with or without the prefix that it has under a head.
        spellings = [name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")] if prefix else [name]
        return next((spelling for spelling in spellings if spelling in slots), None)

    for number in range(len(checkpoint)):
        stored = checkpoint.describe(number)[0]
        name = stored if rename is None else rename(stored)
        if name is None:
            continue
        name, piece = (name, None) if slot_named(name) else conversions.apply(name)
        if (name := slot_named(name)) is None:
            result.unexpected.append(stored)
        elif piece is not None:
            stacks.setdefault(name, {})[piece] = number
        elif numbers.setdefault(name, number) != number:
            other = checkpoint.describe(numbers[name])[0]
            raise ValueError(f"{os.fspath(path)}: tensors {other!r} and {stored!r} would both fill {name!r}")

    ties: dict[Hashable, list[Slot]] = {}
    for slot in slots.values():
        ties.setdefault(_identity(slot, library.module), []).append(slot)
    for tied in ties.values():
        targets = _targets(tied, numbers, checkpoint, path)
        if not targets and (stack := stacks.get(tied[0].name)):
            targets = [_stacked(tied, stack, checkpoint, path)]
        for number, _, part in (source for target in targets for source in target.sources(target.slots[0].tensor)):
            _check(number, part, checkpoint, library, path)
        result.targets += targets
        if not targets:
            result.missing += [slot.name for slot in tied]
    result.unsaved = [slot for slot in unsaved if slot.tensor.is_meta]
    result.targets.sort(key=lambda target: target.number)
    return result


def _slots(model: Any) -> tuple[dict[str, Slot], list[Slot]]:
    """The slots that a checkpoint can fill, and the buffers that are never saved.

    This avoids `state_dict`, whose hooks may return copies. Filling a copy would silently change nothing.
    """
    saved, unsaved = {}, []
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                slot = Slot(f"{prefix}.{attribute}" if prefix else attribute, module, attribute, tensor)
                if attribute in module._non_persistent_buffers_set:
                    unsaved.append(slot)
                else:
                    saved[slot.name] = slot
    return saved, unsaved


def _is_plain(tensor: Any, torch: Any) -> bool:
    """Whether a tensor's elements are in its own memory. Sharded and quantized subclasses keep theirs elsewhere."""
    if torch.nn.parameter.is_lazy(tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return tensor.layout is torch.strided and not tensor.is_quantized


def _is_freed(tensor: Any) -> bool:
    """FSDP frees a parameter by shrinking its storage and keeping its shape."""
    if tensor.is_meta or not tensor.numel():
        return False
    last = tensor.storage_offset() + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return bool(last * tensor.element_size() >= tensor.untyped_storage().nbytes())


def _identity(slot: Slot, torch: Any) -> Hashable:
    tensor = slot.tensor
    if not _is_plain(tensor, torch) or tensor.is_meta or not tensor.numel():
        return id(tensor)
    return (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


def _targets(
    tied: list[Slot], numbers: dict[str, int], checkpoint: Checkpoint, path: str | os.PathLike[str]
) -> list[Target]:
    """One target for slots that share a tensor, unless the checkpoint gives them different values."""
    targets: list[Target] = []
    for slot in (slot for slot in tied if slot.name in numbers):
        number = numbers[slot.name]
        same = next((target for target in targets if checkpoint.identical(target.number, number)), None)
        if same:
            same.slots.append(slot)
            continue
        for other in (other for target in targets for other in target.slots):
            if other.module is slot.module and other.attribute == slot.attribute:
                raise ValueError(
                    f"{os.fspath(path)}: {other.name!r} and {slot.name!r} differ in the checkpoint, "
                    "but name the same tensor of one shared module"
                )
        if targets:
            _log.warning("untying %s from %s, since they differ in %s", slot.name, targets[0].slots[0].name, path)
        targets.append(Target(number, checkpoint.describe(number)[1], [slot], slot.tensor.is_meta or bool(targets)))
    if targets:
        taken = {(id(slot.module), slot.attribute) for target in targets[1:] for slot in target.slots}
        targets[0].slots += [s for s in tied if s.name not in numbers and (id(s.module), s.attribute) not in taken]
    return targets


def _stacked(tied: list[Slot], stack: dict[Piece, int], checkpoint: Checkpoint, path: str | os.PathLike[str]) -> Target:
    name, shape, kinds = tied[0].name, tuple(tied[0].tensor.shape), next(iter(stack)).kinds
    if len(stack) != shape[0] * kinds or max(piece.expert for piece in stack) >= shape[0]:
        counts = (
            f"{shape[0] * kinds} matrices of {shape[0]} experts, and the checkpoint has {len(stack)} matrices for it"
        )
        raise ValueError(f"{os.fspath(path)}: {name!r} can't be loaded: it stacks {counts}")
    pieces = [(number, checkpoint.describe(number)[1], piece.place_in(shape)) for piece, number in stack.items()]
    return Target(*pieces[0][:2], tied, tied[0].tensor.is_meta, pieces=pieces)


def _check(number: int, tensor: Any, checkpoint: Checkpoint, library: Framework, path: str | os.PathLike[str]) -> None:
    name, code, shape, _ = checkpoint.describe(number)
    library.require(code, name, path)
    shape = library.shape(code, shape, name, path)
    if not _is_plain(tensor, library.module):
        cause = f"the model has a lazy, sparse, sharded or quantized {type(tensor).__name__} there"
    elif tuple(tensor.shape) != shape:
        cause = f"it has the shape {list(shape)}, and the model has {list(tensor.shape)}"
    elif _is_freed(tensor):
        cause = "the model's tensor has had its memory freed"
    elif (stored := library.dtypes[code]) != tensor.dtype and (
        code == "F4" or not library.module.can_cast(stored, tensor.dtype)
    ):
        cause = f"it is {stored}, which would lose its meaning as the model's {tensor.dtype}"
    else:
        return
    raise ValueError(f"{os.fspath(path)}: tensor {name!r} can't be loaded: {cause}")
