"""PyTorch: optimizers, DataLoaders and their workers, and devices. `rescue/dataloader.py` resumes a DataLoader."""

from __future__ import annotations

import os
import sys
from time import monotonic
from types import ModuleType
from typing import Any, NamedTuple

from ..core import link, waker
from ..core.frames import MAX_FRAMES, stack
from ..core.hooks import EVIDENCE, REHEARSAL, RESCUE, STEPS, Hook
from ..core.patching import around, call_before
from ..progress import steps
from ..progress.steps import count

TRAINER_MODULES: tuple[str, ...] = ()
# A job that makes a new optimizer for every step never repeats one, so a step also ends after this many optimizers.
MAX_OPTIMIZERS_PER_STEP = 8
# Adam keeps two moments for each trained parameter.
OPTIMIZER_STATES = 2

# Workers start again with each epoch, so each loader's settings are reported only once.
_reported_loaders: set[tuple[int, int]] = set()


def on_optimizer_step(optimizer: object) -> None:
    count.sole_optimizer = None
    if count.trainer_step is not None and (step := count.trainer_step()) is not None:
        steps.advance(step)
    # With several optimizers, a new step starts when one of them steps again.
    elif not count.stepped or id(optimizer) in count.stepped or len(count.stepped) > MAX_OPTIMIZERS_PER_STEP:
        count.stepped, count.sole_optimizer = {id(optimizer)}, id(optimizer)
        count.total = None
        steps.advance(count.step + 1)
    else:
        count.stepped.add(id(optimizer))


def _hook_optimizers(module: ModuleType) -> None:
    on_step = link.guarded(on_optimizer_step)
    torch = sys.modules["torch"]

    def after_step(optimizer: object, args: object, kwargs: object) -> None:
        # If Dynamo traced this counter into a compiled step, it would break the graph or force a recompile each time.
        compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None)
        if (compiling is not None and compiling()) or count.trainer_counts:
            return
        # This fast path avoids function calls. A step leaves the CPU's caches cold, so each call costs microseconds.
        if id(optimizer) == count.sole_optimizer and monotonic() < count.next_poll:
            count.step += 1
            count.unsent = True
        else:
            on_step(optimizer)

    if register := getattr(module, "register_optimizer_step_post_hook", None):
        register(after_step)
    else:
        link.log("skipped counting optimizer steps: this version of PyTorch has no global step hook")


def _on_next_batch() -> None:
    if not (count.step or count.trainer_counts or count.trainer_step or link.is_worker):
        count.batches += 1
        count.unsent = True
    steps.poll()


def _on_workers_start(_: object, loader: object = None, *__: object) -> None:
    settings = getattr(loader, "__dict__", {})
    workers, prefetch = settings.get("num_workers"), settings.get("prefetch_factor")
    if type(workers) is int and type(prefetch) is int and (workers, prefetch) not in _reported_loaders:
        _reported_loaders.add((workers, prefetch))
        frames = stack(sys._getframe())[:MAX_FRAMES]
        link.send({"loader": {"loader": {"workers": workers, "prefetch_factor": prefetch}, "frames": frames}})


def _hook_dataloader(module: ModuleType) -> None:
    from ..progress import batches, evaluations

    call_before(getattr(module, "_MultiProcessingDataLoaderIter", None), "__init__", _on_workers_start)
    if (iterator := getattr(module, "_BaseDataLoaderIter", None)) is None:
        return link.log("skipped counting batches: this version of PyTorch has another DataLoader")

    def on_batch(iterator: object, batch: object) -> None:
        batches.observe(batch)
        evaluations.observe(iterator)

    def on_length(loader: object, length: int) -> None:
        settings = vars(loader)
        batch_sampler = settings.get("batch_sampler")
        evaluations.remember_length(settings.get("sampler") if batch_sampler is None else batch_sampler, length)

    before, after, after_length = link.guarded(_on_next_batch), link.guarded(on_batch), link.guarded(on_length)

    @around(module.DataLoader, "__len__")
    def _(length_of: Any, loader: object) -> object:
        after_length(loader, length := length_of(loader))
        return length

    @around(iterator, "__next__")
    def _(fetch: Any, self: object) -> object:
        before()
        batch = fetch(self) if batches.source is None else batches.source(fetch, self)
        after(self, batch)
        return batch


def _on_fetch(*_: object) -> None:
    if not link.is_worker and sys.modules["torch.utils.data"].get_worker_info() is not None:
        link.is_worker = True
        link.send({"hello": {}})
    if link.is_worker:
        steps.poll()


def _hook_workers(module: ModuleType) -> None:
    for name in ("_MapDatasetFetcher", "_IterableDatasetFetcher"):
        call_before(getattr(module, name, None), "fetch", _on_fetch)


def _hook_devices(module: ModuleType) -> None:
    from ..devices import cuda_graphs, device_errors, readings

    steps.REPORTERS["devices"] = readings.report
    if hasattr(module, "CUDAGraph"):
        cuda_graphs.install(module)
    if error_class := getattr(module, "OutOfMemoryError", None):
        device_errors.install(error_class)
    else:
        link.log("skipped watching for device OOM errors: this version of PyTorch has no class for them")
    if "MEMWARDEN_SPILL_CONTROL" in os.environ:
        from ..devices import device_spill

        device_spill.install()


def _hook_dynamo(module: ModuleType) -> None:
    native = getattr(getattr(sys.modules["torch"]._C, "_dynamo", None), "eval_frame", None)
    skip_code = getattr(module, "skip_code", None) or getattr(native, "skip_code", None)
    if skip_code and (swap := getattr(native, "set_eval_frame", None)):
        from ..core import own_code

        own_code.for_each(skip_code)
        link.swap_frame_callback = swap
    else:
        waker.give_up("this version of Dynamo would trace the census")


def _hook_resume(module: ModuleType) -> None:
    from ..rescue import dataloader, initial_rng

    dataloader.install(module)
    initial_rng.restore()


def _hook_rehearsal(module: ModuleType) -> None:
    from ..rehearsal import pytorch

    pytorch.install()


def _hook_rehearsal_of_dynamo(module: ModuleType) -> None:
    from ..rehearsal import compilers

    compilers.hide_from_dynamo(module)


class ModelBytes(NamedTuple):
    weights: int
    weights_on_device: int
    checkpoint: int


def model_bytes(model: Any) -> ModelBytes:
    weights = on_device = trained = 0
    for parameter in model.parameters():
        # A lazy module's parameters have no size yet.
        if type(parameter).__name__ != "UninitializedParameter":
            size = parameter.numel() * parameter.element_size()
            weights += size
            # A rank writes only its own shard.
            here = getattr(parameter, "_local_tensor", parameter)
            on_device += here.numel() * here.element_size() * (here.device.type != "cpu")
            trained += size * parameter.requires_grad
    return ModelBytes(weights, on_device, weights + OPTIMIZER_STATES * trained)


HOOKS = (
    Hook(STEPS, "torch.optim.optimizer", _hook_optimizers),
    Hook(EVIDENCE, "torch.cuda", _hook_devices),
    Hook(EVIDENCE, "torch._dynamo.eval_frame", _hook_dynamo),
    Hook(EVIDENCE, "torch.utils.data.dataloader", _hook_dataloader),
    Hook(EVIDENCE, "torch.utils.data._utils.fetch", _hook_workers),
    Hook(RESCUE, "torch.utils.data.dataloader", _hook_resume),
    Hook(REHEARSAL, "torch", _hook_rehearsal),
    Hook(REHEARSAL, "torch._dynamo.eval_frame", _hook_rehearsal_of_dynamo),
)
