"""`load_into`: a checkpoint straight into a model's own memory."""

import logging
import os
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from memwarden._native import Checkpoint, Filler, converts
from memwarden._stats import Stats
from memwarden._weights.accounting import StatsRecorder, budget_text, checked_stats
from memwarden._weights.buffers import guard_unfilled, rebuilt
from memwarden._weights.frameworks import Framework
from memwarden._weights.match import Target, match
from memwarden._weights.staging import Staging

_log = logging.getLogger("memwarden")
# Enough names to show a pattern, such as a wrong prefix.
_MAX_LISTED = 5


class LoadReport(NamedTuple):
    """The model's tensors that got no value, and the checkpoint's that had no place."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_into(
    model: Any,
    path: str | os.PathLike[str],
    *,
    budget: int | str | None = None,
    device: Any = "cpu",
    rename: Callable[[str], str | None] | None = None,
    strict: bool = False,
    stats: Stats | None = None,
) -> LoadReport:
    """Fills a `torch.nn.Module` in place from a safetensors file, index or directory, converting to the model's dtypes.

    Names, shapes and dtypes are checked before anything is changed. Tied weights stay tied.

    Args:
        budget: The most that the loader holds beside the model, in bytes or as a size like "64M". It may be smaller
            than any tensor.
        device: Where tensors that are on the meta device are made. The others stay where they are.
        rename: Gives the model's name for a name in the checkpoint, or None to leave it out.
        strict: Raises if any name is missing or unexpected. Otherwise, missing names are logged as a warning.
        stats: Receives the times and sizes.
    """
    size, stats, library = budget_text(budget), checked_stats(stats), Framework("pt")
    torch = library.module
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    device = torch.device(device)
    if device.type == "meta":
        raise ValueError("device must be one that holds values, not 'meta'")

    started = perf_counter()
    checkpoint = Checkpoint(path)
    found = match(model, checkpoint, library, rename, path)
    buffers = rebuilt(model, device, torch)
    filled = {(id(buffer.module), buffer.attribute) for buffer in buffers}
    found.missing += [slot.name for slot in found.unsaved if (id(slot.module), slot.attribute) not in filled]
    if strict and (found.missing or found.unexpected):
        names = f"missing: {_abbreviated(found.missing)}; unexpected: {_abbreviated(found.unexpected)}"
        raise ValueError(f"{os.fspath(path)} does not match the model; {names}")
    numbers = [number for it in found.targets for number in [piece[0] for piece in it.pieces] or [it.number]]
    filler = Filler(checkpoint, size, sum(checkpoint.describe(number)[3] for number in numbers))
    recorder = None if stats is None else StatsRecorder(stats)
    staging = Staging(filler, library, device.type == "cuda" or any(t.slots[0].tensor.is_cuda for t in found.targets))
    try:
        for target in found.targets:
            target.tensor = _memory(target, filler, library, device)
        _fill(found.targets, filler, staging, library)
    finally:
        filler.close()
        if stats and recorder:
            _, scratch, read = filler.usage()
            recorder.close(scratch + staging.nbytes, read)
            stats.load_time_sec += perf_counter() - started

    # Attach the tensors last, so that a failed load leaves no half-filled tensor where a meta one was.
    for target in found.targets:
        if target.needs_memory:
            _attach(target, torch)
    for module, attribute, value in buffers:
        module._buffers[attribute] = value
    guard_unfilled(model)
    if stats:
        stats.total_param_num += sum(t.tensor.numel() * (2 if t.code == "F4" else 1) for t in found.targets)
    if found.missing:
        _log.warning("%s has no value for these tensors of the model: %s", os.fspath(path), _abbreviated(found.missing))
    return LoadReport(found.missing, found.unexpected)


def _abbreviated(names: list[str]) -> str:
    listed = ", ".join(repr(name) for name in names[:_MAX_LISTED]) or "none"
    return f"{listed} and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else listed


def _memory(target: Target, filler: Filler, library: Framework, device: Any) -> Any:
    old = target.slots[0].tensor
    if not target.needs_memory:
        return old.detach()
    place = device if old.is_meta else old.device
    if place.type == "cpu" and old.is_contiguous() and old.dtype in library.dtypes.values():
        return library.wrap(filler.allocate(old.nbytes), old.dtype, tuple(old.shape))
    return library.module.empty_like(old, device=place, requires_grad=False)


def _fill(targets: list[Target], filler: Filler, staging: Staging, library: Framework) -> None:
    codes = {dtype: code for code, dtype in library.dtypes.items()}
    spans, staged = [], []
    sources = [(*source, target.needs_memory) for target in targets for source in target.sources(target.tensor)]
    for number, stored, tensor, is_new in sorted(sources, key=lambda source: source[0]):
        if not tensor.numel():
            continue
        wanted = codes.get(tensor.dtype, stored)
        code = wanted if wanted != stored and converts(stored, wanted) else stored
        if library.dtypes[code] == tensor.dtype and _is_addressable(tensor):
            spans.append((number, 0, code, tensor.data_ptr(), tensor.numel() * tensor.element_size()))
            if not is_new and not tensor.is_inference():
                # Bump the version as `copy_` would, so that autograd refuses a graph that saved the old values.
                library.module.autograd.graph.increment_version(tensor)
        else:
            staged.append((number, code, tensor))
    ticket = filler.start(spans, [target.tensor.untyped_storage() for target in targets])
    for number, code, tensor in staged:
        staging.add(number, code, tensor)
    staging.finish()
    filler.wait(ticket)


def _is_addressable(tensor: Any) -> bool:
    """Whether writing a file's bytes at its address gives it the file's values."""
    plain = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return bool(plain and tensor.data_ptr() % tensor.element_size() == 0)


def _attach(target: Target, torch: Any) -> None:
    made: dict[int, Any] = {}
    for _, module, attribute, old in target.slots:
        if id(old) not in made:
            # What `Parameter.__new__` does, for any subclass, whatever its constructor takes.
            made[id(old)] = torch.Tensor._make_subclass(type(old), target.tensor, old.requires_grad)
            vars(made[id(old)]).update(vars(old))
        setattr(module, attribute, made[id(old)])
