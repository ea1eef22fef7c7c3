"""Ultralytics, whose validation takes seconds in every epoch of a rehearsal and is the same each time."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from ..core.hooks import REHEARSAL, Hook
from ..core.patching import around

TRAINER_MODULES: tuple[str, ...] = ()
# The second validation runs with the optimizer's state, and with whatever the first one left in memory.
VALIDATED_EPOCHS = 2


def _rehearse_trainer(module: ModuleType) -> None:
    @around(module.BaseTrainer, "run_callbacks")
    def _(call: Any, trainer: Any, event: str) -> None:
        call(trainer, event)
        # Its plots are of made-up detections, and take no memory on the device.
        trainer.args.plots = False
        # With these settings off, it still validates and saves after its last epoch.
        if event == "on_fit_epoch_end" and trainer.epoch + 1 - trainer.start_epoch >= VALIDATED_EPOCHS:
            trainer.args.val = trainer.args.save = False
            trainer.stopper.patience = float("inf")


HOOKS = (Hook(REHEARSAL, "ultralytics.engine.trainer", _rehearse_trainer),)
