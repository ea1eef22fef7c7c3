"""Lightning: its steps, its loggers, and rehearsing its Trainer. `lightning_rescue.py` saves it."""

from __future__ import annotations

import math
import sys
import weakref
from types import ModuleType
from typing import Any

from ..core.hooks import REHEARSAL, RESCUE, STEPS, Hook
from ..core.patching import around, call_before
from ..progress.steps import count

# Lightning ships under two names.
PACKAGES = ("lightning.pytorch", "pytorch_lightning")
TRAINER_MODULES = tuple(f"{package}.trainer" for package in PACKAGES)
# The settings that a rehearsal can change, as the Trainer spells them.
SETTINGS = {"precision": "precision", "accumulation": "accumulate_grad_batches"}


def total_steps(trainer: Any) -> int | None:
    """The `global_step` at which fitting will end. Call it as an epoch starts or resumes.

    `estimated_stepping_batches` would set up the data again.
    """
    ends = [trainer.max_steps] if trainer.max_steps > 0 else []
    batches, epochs, loop = trainer.num_training_batches, trainer.max_epochs, trainer.fit_loop
    if epochs is not None and epochs > 0 and 0 < batches < math.inf:
        accumulated = trainer.accumulate_grad_batches
        batches_done = loop.epoch_loop.batch_progress.current.processed % batches if loop.restarting else 0
        epochs_left = epochs - loop.epoch_progress.current.processed
        steps_left = math.ceil(batches / accumulated) * epochs_left - batches_done // accumulated
        ends.append(trainer.global_step + steps_left * max(len(trainer.optimizers), 1))
    return int(min(ends)) if ends else None


def _on_epoch_start(loop: Any, *_: object) -> None:
    reference = weakref.ref(loop.trainer)

    def step_under_way() -> int | None:
        trainer = reference()
        return trainer.global_step + 1 if trainer is not None and trainer.training else None

    count.trainer_step, count.sole_optimizer = step_under_way, None
    count.total = total_steps(loop.trainer)


def _hook_steps(module: ModuleType) -> None:
    call_before(getattr(module, "_FitLoop", None), "on_advance_start", _on_epoch_start)


def logger_step(trainer: Any) -> int:
    """The step that Lightning gives its loggers, some of which drop figures whose steps are out of order."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def log_metrics(trainer: Any, metrics: dict[str, float]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=logger_step(trainer))


def _hook_rescue(module: ModuleType) -> None:
    from . import lightning_rescue

    lightning_rescue.wrap_run(module)


def _end_early(trainer: Any) -> None:
    """Asks Lightning to stop, which makes it validate once more and then end its epoch."""
    from ..rehearsal import findings

    trainer.should_stop, trainer.check_val_every_n_epoch = True, 1
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "_every_n_train_steps", 0) or getattr(callback, "_every_n_epochs", 0) > 1:
            trainer.save_checkpoint(f"{findings.directory}/rehearsal-{trainer.global_rank}.ckpt")
            break


def _rehearse_trainer(module: ModuleType) -> None:
    from ..rehearsal import findings, labels, trainers

    package = module.__name__.removesuffix(".trainer.trainer")
    runs: weakref.WeakKeyDictionary[Any, trainers.Training] = weakref.WeakKeyDictionary()

    @around(module.Trainer, "__init__", required=True)
    def _(create: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        changes = {SETTINGS[name]: value for name, value in findings.changes.items() if name in SETTINGS}
        create(trainer, *args, **kwargs | changes)

    # Before Lightning 2, `_call_callback_hooks` was a method of the Trainer.
    is_method = hasattr(module.Trainer, "_call_callback_hooks")

    @around(module.Trainer if is_method else sys.modules[f"{package}.trainer.call"], "_call_callback_hooks")
    def _(call: Any, trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> None:
        call(trainer, hook_name, *args, **kwargs)
        if hook_name == "on_train_start":
            runs[trainer] = trainers.Training()
            settings: Any = {
                "accumulation": trainer.accumulate_grad_batches,
                "is_mixed": "16" in str(trainer.precision),
            }
            findings.tell({"trainer": {"framework": "lightning", **settings}})  # type: ignore[typeddict-item]
        elif hook_name == "on_train_end" and trainer in runs:
            runs.pop(trainer).end()
        elif hook_name == "on_train_batch_end" and not trainer.fit_loop._should_accumulate():
            left = count.total and max(count.total - trainer.global_step, 0) // max(len(trainer.optimizers), 1)
            if runs[trainer].end_step(left, can_skip=False) and not trainer.should_stop:
                _end_early(trainer)

    for file, loop in (("evaluation_loop", "_EvaluationLoop"), ("prediction_loop", "_PredictionLoop")):
        trainers.in_phase(getattr(sys.modules.get(f"{package}.loops.{file}"), loop, None), "run", labels.EVALUATION)
    trainers.in_phase(module.Trainer, "save_checkpoint", labels.SAVING, "a save")


HOOKS = (
    *(Hook(STEPS, f"{package}.loops.fit_loop", _hook_steps) for package in PACKAGES),
    *(Hook(RESCUE, f"{package}.trainer.trainer", _hook_rescue) for package in PACKAGES),
    *(Hook(REHEARSAL, f"{package}.trainer.trainer", _rehearse_trainer) for package in PACKAGES),
)
