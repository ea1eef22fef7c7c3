"""Saving and resuming a Hugging Face Trainer.

It saves just before a step's batches are fetched. By then the last step's logging, evaluation and checkpoint are
done, and so are those of an epoch that it ended; and the Trainer has decided to go on.
"""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from functools import wraps
from types import ModuleType
from typing import Any

from .. import steps
from . import loaders, training
from .swaps import swapped, weight_bytes

NEEDED = ("get_batch_samples", "_save_checkpoint", "_load_rng_state")


def install(callbacks: ModuleType) -> None:
    # Every Trainer makes one of these, by which time the Trainer's own module is whole.
    steps.precede(callbacks.CallbackHandler, "__init__", _wrap_train)


def _wrap_train(*_: object) -> None:
    module = sys.modules.get("transformers.trainer")
    if module is None or hasattr(module.Trainer.train, "_memwarden"):
        return
    original = module.Trainer.train

    @wraps(original)
    def train(trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        # Scripts empty their output folder, upload it, or refuse to start unless it is empty.
        beside = f"{os.path.abspath(trainer.args.output_dir)}.memwarden"
        session = training.begin("the Hugging Face Trainer", beside, _obstacle(trainer, trial))
        if session is None:
            return original(trainer, resume_from_checkpoint, trial, *args, **kwargs)
        with ExitStack() as undo:
            undo.callback(session.end)
            run = Run(module, trainer, session, undo)
            result = original(trainer, run.checkpoint or resume_from_checkpoint, trial, *args, **kwargs)
            session.end(completed=True)
            return result

    train._memwarden = True  # type: ignore[attr-defined]
    module.Trainer.train = train


def _obstacle(trainer: Any, trial: object) -> str | None:
    if trial is not None:
        return "it is a hyperparameter search"
    if not all(hasattr(trainer, name) for name in NEEDED):
        return "this version of transformers is too old"
    if not type(trainer)._inner_training_loop.__module__.startswith("transformers."):
        return f"{type(trainer).__name__} has a training loop of its own"
    return None


class Run:
    def __init__(self, module: ModuleType, trainer: Any, session: training.Training, undo: ExitStack) -> None:
        self.trainer, self.session, self.undo = trainer, session, undo
        self.saved = session.state() if session.resume else None
        self.checkpoint = session.resume and f"{session.resume}/checkpoint-{session.step}"
        self.feed: loaders.Feed | None = None
        self.used = self.epochs = 0
        # Batches that the Trainer skipped by itself, on resuming from a checkpoint of the script's own.
        self.skipped = 0
        self._get_batches, self._call_event = trainer.get_batch_samples, trainer.callback_handler.call_event
        self._skip = module.skip_first_batches
        undo.enter_context(swapped(trainer, get_batch_samples=self.get_batches))
        undo.enter_context(swapped(trainer.callback_handler, call_event=self.call_event))
        undo.enter_context(swapped(module, skip_first_batches=self.skip))
        self.while_resuming = undo.enter_context(ExitStack())
        if self.saved:
            # The Trainer's own way restores the random state too late, and its workers' not at all.
            self._load_rng_state = trainer._load_rng_state
            undo.enter_context(swapped(trainer, _load_rng_state=lambda _: None))
            self.while_resuming.enter_context(swapped(trainer, get_resumed_dataloader=self.skip))
            self.while_resuming.enter_context(swapped(trainer.args, ignore_data_skip=False, eval_on_start=False))

    def skip(self, loader: Any, num_batches: int = 0) -> Any:
        if self.saved:
            return loader
        self.skipped = num_batches
        return self._skip(loader, num_batches)

    def call_event(self, event: str, *args: Any, **kwargs: Any) -> Any:
        control = self._call_event(event, *args, **kwargs)
        if event == "on_train_begin":
            self._begin()
        elif event == "on_epoch_begin" and self.feed is not None:
            self.used, self.skipped, self.epochs = 0, 0, self.epochs + 1
            self.feed.new_epoch()
        elif event == "on_train_end":
            self.session.end()
        return control

    def _stateful_callbacks(self) -> list[Any]:
        exportable = sys.modules["transformers.trainer_callback"].ExportableState
        return [callback for callback in self.trainer.callback_handler.callbacks if isinstance(callback, exportable)]

    def _begin(self) -> None:
        self.feed = loaders.Feed(self.trainer.callback_handler.train_dataloader)
        self.undo.callback(self.feed.close)
        if self.saved:
            self.feed.resume(self.saved["data"])
            for reason in [*self.feed.doubts(), *self.saved["doubts"]]:
                training.inexact(reason)
            states = list(self.saved["callbacks"])
            for callback in self._stateful_callbacks():
                if match := next((state for state in states if state[0] == type(callback).__name__), None):
                    states.remove(match)
                    vars(callback).update(match[1])
        if self.session.shield is None:
            # Weights on a device are copied to the host to be written; those on the host are not copied.
            _, on_device, checkpoint = weight_bytes(self.trainer.model)
            self.session.ready(on_device, checkpoint)

    def get_batches(self, batches: Any, *args: Any, **kwargs: Any) -> Any:
        if self.feed is not None:
            if self.saved:
                self.while_resuming.close()
                self._load_rng_state(self.checkpoint)
                self.feed.replay(batches)
                self.used, self.saved = self.saved["data"]["used"], None
            elif self.trainer.state.global_step > 0:
                self.session.between_steps(self.trainer.state.global_step, self._save)
        result = self._get_batches(batches, *args, **kwargs)
        self.used += len(result[0])
        return result

    def _save(self, folder: str) -> dict[str, Any]:
        assert self.feed is not None
        trainer, doubts = self.trainer, []
        data = self.feed.position(self.used + self.skipped)
        if self.skipped:
            data["workers"] = data["ahead"] = {}
            doubts.append("it was saved in an epoch that it had resumed itself, so random augmentation differs")
        if self.epochs > 1 and not sys.modules["transformers.trainer_utils"].has_length(self.feed.source):
            doubts.append("its dataset has no length, so the Trainer counts epochs from 0 again")
        # Nothing of the user's is rotated out, uploaded, or displaced as the best checkpoint.
        private = {"save_total_limit": None, "push_to_hub": False, "save_strategy": "no"}
        with swapped(trainer.args, output_dir=folder, save_only_model=False, **private):
            trainer._save_checkpoint(trainer.model_wrapped, None)
        if trainer.args.should_save and not os.path.isdir(f"{folder}/checkpoint-{trainer.state.global_step}"):
            raise FileNotFoundError(f"{type(trainer).__name__} wrote no checkpoint where it was asked to")
        callbacks = [(type(it).__name__, it.state().get("attributes", {})) for it in self._stateful_callbacks()]
        return {"data": data, "callbacks": callbacks, "doubts": doubts}
