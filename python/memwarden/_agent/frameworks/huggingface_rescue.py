"""Saving and resuming the Hugging Face Trainer."""

from __future__ import annotations

import os
import sys
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import wraps
from types import ModuleType
from typing import Any

from ..core.patching import patched
from ..rescue import contents, report, training
from ..rescue.data_check import LATE
from ..rescue.dataloader import LoaderTracker
from ..rescue.script import Script
from ..rescue.training import Training
from . import huggingface_shards
from .pytorch import model_bytes

# Rescue patches or calls these, and older versions lack them.
REQUIRED_ATTRIBUTES = ("get_batch_samples", "_save_checkpoint", "_load_rng_state", "_inner_training_loop")
REQUIRED_FUNCTIONS = ("skip_first_batches", "get_last_checkpoint")
# With these too, a save can be made in the middle of an evaluation.
EVALUATION_ATTRIBUTES = ("_evaluate", "_maybe_log_save_evaluate")
LOSS_ATTRIBUTES = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")
# The Trainer restores these itself, or makes them anew.
RESTORED_ATTRIBUTES = ("optimizer", "lr_scheduler", "accelerator", "args", "state", "control", "callback_handler")
# Existing saves use this name for the key.
INEXACT_REASONS_KEY = "doubts"


def wrap_train() -> None:
    module = sys.modules.get("transformers.trainer")
    if module is None or hasattr(module.Trainer.train, "_memwarden"):
        return
    original = module.Trainer.train

    @wraps(original)
    def train(trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        # Scripts empty their output directory, upload it, or refuse to start unless it is empty.
        directory = f"{os.path.abspath(trainer.args.output_dir)}.memwarden"
        unsupported, own = _why_unsupported(module, trainer, trial), resume_from_checkpoint
        if own is True and not unsupported and os.path.isdir(trainer.args.output_dir):
            own = module.get_last_checkpoint(trainer.args.output_dir)
        session = training.begin("the Hugging Face Trainer", directory, unsupported, own)
        if session is None:
            return original(trainer, resume_from_checkpoint, trial, *args, **kwargs)
        with ExitStack() as undo:
            undo.callback(session.end)
            run = RescuedRun(module, trainer, session, undo)
            result = original(trainer, run.checkpoint or resume_from_checkpoint, trial, *args, **kwargs)
            session.end(completed=True)
            return result

    train._memwarden = True  # type: ignore[attr-defined]
    module.Trainer.train = train


def _why_unsupported(module: ModuleType, trainer: Any, trial: object) -> str | None:
    if trial is not None:
        return "it is a hyperparameter search"
    required = [(trainer, name) for name in REQUIRED_ATTRIBUTES] + [(module, name) for name in REQUIRED_FUNCTIONS]
    if missing := next((name for owner, name in required if not hasattr(owner, name)), None):
        return f"this version of transformers has no `{missing}`"
    if not type(trainer)._inner_training_loop.__module__.startswith("transformers."):
        return f"{type(trainer).__name__} has a training loop of its own"
    return huggingface_shards.why_unsafe(trainer)


class RescuedRun:
    """One call of `train`. It saves just before a step's batches are fetched. By then the last step's logging,
    evaluation and checkpoint are done, as are those of an epoch that it ended, and the Trainer has decided to go on.

    It also saves before and between an evaluation's batches, as things stood when that began. A resume then
    evaluates first.
    """

    def __init__(self, module: ModuleType, trainer: Any, session: Training, undo: ExitStack) -> None:
        self.trainer, self.session, self.undo = trainer, session, undo
        self.script = Script(session, self._parts)
        undo.callback(self.script.close)
        self.saved = self.script.saved
        self.checkpoint = session.resume and f"{session.resume}/checkpoint-{session.step}"
        self.tracker: LoaderTracker | None = None
        self.used = 0
        # The epoch last passed to the loader's `set_epoch`, and how far the Trainer's own count is behind it.
        self.epoch = self.epochs_lost = 0
        # The sum of the losses since the last one was logged. Before version 5, the Trainer has it in a local.
        self.loss: Any = None
        self.unlogged_loss = 0.0
        # Batches that the Trainer skipped by itself, on resuming from a checkpoint of the script's own.
        self.skipped = 0
        # Which of `on_step_end` and `on_epoch_end` came last, and what a save would record of the current evaluation.
        self.evaluates_after: str | None = None
        self.evaluation: dict[str, Any] | None = None
        # Training ended with the evaluation that was resumed, so the epoch that the Trainer then starts is not run.
        self.is_over = False
        self._get_batches, self._call_event = trainer.get_batch_samples, trainer.callback_handler.call_event
        self._skip = module.skip_first_batches
        undo.enter_context(patched(trainer, get_batch_samples=self.get_batches))
        undo.enter_context(patched(trainer.callback_handler, call_event=self.call_event))
        undo.enter_context(patched(module, skip_first_batches=self.skip))
        if all(hasattr(trainer, name) for name in EVALUATION_ATTRIBUTES):
            self._evaluate = trainer._evaluate
            self._maybe_log = trainer._maybe_log_save_evaluate
            undo.enter_context(patched(trainer, _evaluate=self.evaluate, _maybe_log_save_evaluate=self.maybe_log))
        self.while_resuming = undo.enter_context(ExitStack())
        if self.saved:
            huggingface_shards.load_by_rank(trainer, str(self.checkpoint), undo)
            # The Trainer's own way restores the random state too late, and its workers' not at all.
            self._load_rng_state = trainer._load_rng_state
            undo.enter_context(patched(trainer, _load_rng_state=lambda _: None))
            self.while_resuming.enter_context(patched(trainer, get_resumed_dataloader=self.skip))
            self.while_resuming.enter_context(patched(trainer.args, ignore_data_skip=False, eval_on_start=False))

    def skip(self, loader: Any, num_batches: int = 0) -> Any:
        if self.saved:
            return loader
        self.skipped = num_batches
        return self._skip(loader, num_batches)

    def call_event(self, event: str, *args: Any, **kwargs: Any) -> Any:
        if self.is_over and event in ("on_epoch_begin", "on_epoch_end"):
            return self.trainer.control
        if event == "on_train_begin":
            self._follow_data()
        with (
            patched(self.tracker, follows_iterators=False) if self.tracker else nullcontext(),
            self._if_repeated(event),
        ):
            control = self._call_event(event, *args, **kwargs)
        if event == "on_train_begin":
            self.trainer.control = control
            self._begin()
            return self.trainer.control
        if event in ("on_step_end", "on_epoch_end"):
            self.evaluates_after = event
        elif event == "on_prediction_step":
            self._save_if_asked_in_evaluation()
        elif event in ("on_log", "on_evaluate"):
            # By now, the evaluation's results are in the state of the Trainer and its callbacks.
            self.evaluation = None
        elif event == "on_epoch_begin" and self.tracker is not None:
            self.used = self.skipped = 0
            self.tracker.new_epoch()
        elif event == "on_train_end":
            self.session.end()
        return control

    def _stateful_callbacks(self) -> list[Any]:
        exportable = sys.modules["transformers.trainer_callback"].ExportableState
        return [callback for callback in self.trainer.callback_handler.callbacks if isinstance(callback, exportable)]

    def _parts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        trainer, stateful = self.trainer, self._stateful_callbacks()
        callbacks = [it for it in trainer.callback_handler.callbacks if it not in stateful]
        starts = {"model": trainer.model, "callbacks": callbacks, "trainer": trainer}
        # The script's own functions, which may be closures or objects with state.
        starts |= {name: getattr(trainer, name, None) for name in ("compute_metrics", "compute_loss_func")}
        starts |= {"eval_dataset": trainer.eval_dataset}
        given = {name: getattr(trainer, name, None) for name in RESTORED_ATTRIBUTES}
        given |= {f"inner {name}": vars(it).get(name) for name, it in self._wrappers().items()}
        given |= {f"callback {index}": it for index, it in enumerate(stateful)}
        if trainer.model_wrapped is not trainer.model:
            given["wrapped model"] = trainer.model_wrapped
        return starts, given

    def _wrappers(self) -> dict[str, Any]:
        wrappers = {"optimizer": self.trainer.optimizer, "scheduler": self.trainer.lr_scheduler}
        return {name: it for name, it in wrappers.items() if hasattr(it, "__dict__")}

    def _if_repeated(self, event: str) -> AbstractContextManager[None]:
        is_new_epoch = self.saved and (self.saved.get("evaluation") or {}).get("ends_epoch")
        if not self.saved or event not in ("on_train_begin", *([] if is_new_epoch else ["on_epoch_begin"])):
            return nullcontext()
        trainer = self.trainer
        return self.script.repeating_hooks([trainer.optimizer], lambda: trainer._load_from_checkpoint(self.checkpoint))

    def _follow_data(self) -> None:
        loader = self.trainer.callback_handler.train_dataloader
        self.tracker = self.script.follow_data(
            loader, lambda: vars(self.trainer.state).update(global_step=LATE, epoch=LATE)
        )
        if hasattr(loader, "set_epoch") and not sys.modules["transformers.trainer_utils"].has_length(loader):
            # With no length to go by, a resumed Trainer counts epochs from 0, and a stream would repeat its shuffles.
            self.epochs_lost, set_epoch = self.saved.get("epoch", 0) if self.saved else 0, loader.set_epoch

            def set_true_epoch(epoch: int) -> None:
                self.epoch = epoch + self.epochs_lost
                set_epoch(self.epoch)

            self.undo.enter_context(patched(loader, set_epoch=set_true_epoch))

    def maybe_log(self, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if loss is not None:
            self.loss = loss.add_(self.unlogged_loss) if self.unlogged_loss else loss
            self.unlogged_loss = 0.0
        return self._maybe_log(loss, *args, **kwargs)

    def _losses(self) -> dict[str, Any]:
        """Returns the sums behind the logged losses and the final `train_loss`. The Trainer's checkpoint lacks them."""
        unlogged = self.unlogged_loss + (0.0 if self.loss is None else float(self.loss))
        own = vars(self.trainer)
        return {"unlogged": unlogged, "attributes": {name: own[name] for name in LOSS_ATTRIBUTES if name in own}}

    def _begin(self) -> None:
        assert self.tracker is not None
        self.script.begin()
        if self.saved:
            self.tracker.resume(self.saved["data"])
            for reason in [*self.tracker.inexact_reasons(), *self.saved[INEXACT_REASONS_KEY]]:
                report.inexact_resume(reason)
            if losses := self.saved.get("losses"):
                self.unlogged_loss = losses["unlogged"]
                vars(self.trainer).update(losses["attributes"])
            states = list(self.saved["callbacks"])
            for callback in self._stateful_callbacks():
                if match := next((state for state in states if state[0] == type(callback).__name__), None):
                    states.remove(match)
                    vars(callback).update(match[1])
        if not self.session.is_ready:
            # Weights on a device are copied to the host to be written; those on the host are not copied.
            size = model_bytes(self.trainer.model)
            self.session.ready(size.weights_on_device, size.checkpoint)
        if self.saved and self.saved.get("evaluation"):
            self._finish_evaluation(self.saved["evaluation"], self.tracker)

    def evaluate(self, trial: Any, ignore_keys_for_eval: Any, *args: Any, **kwargs: Any) -> Any:
        self.evaluation = self._evaluation_to_save(ignore_keys_for_eval)
        try:
            self._save_if_asked_in_evaluation()
            return self._evaluate(trial, ignore_keys_for_eval, *args, **kwargs)
        finally:
            self.evaluation = None

    def _evaluation_to_save(self, ignore_keys: Any) -> dict[str, Any] | None:
        trainer, control = self.trainer, self.trainer.control
        if self.saved or self.tracker is None or self.evaluates_after is None or trainer.is_fsdp_enabled:
            return None
        ends_epoch = float(trainer.state.epoch).is_integer()
        # From the step alone, the Trainer could not tell that an epoch had been cut short.
        is_cut = not ends_epoch and (self.evaluates_after == "on_epoch_end" or control.should_epoch_stop)
        if (is_cut and not control.should_training_stop) or not (weights := contents.sample_of_weights(trainer.model)):
            return None
        if (captured := self.script.capture_before_evaluation(self.used + self.skipped)) is None:
            return None
        return {
            "after": self.evaluates_after,
            "ends_epoch": ends_epoch,
            "control": {name: getattr(control, name) for name in ("should_save", "should_training_stop")},
            "ignore_keys": ignore_keys,
            "weights": weights,
            "captured": captured,
        }

    def _save_if_asked_in_evaluation(self) -> None:
        if self.evaluation is not None:
            step, model = self.trainer.state.global_step, self.trainer.model
            self.session.in_evaluation(step, self._save, model, self.evaluation["weights"])

    def _finish_evaluation(self, evaluation: dict[str, Any], tracker: LoaderTracker) -> None:
        """Does what the Trainer had left to do between the saved step and the next."""
        trainer = self.trainer
        self._load_rng_state(self.checkpoint)
        self._load_rng_state = lambda _: None
        with tracker.as_when_saved(ends_epoch=evaluation["ends_epoch"]):
            vars(trainer.control).update(evaluation["control"], should_evaluate=True, should_log=False)
            self._log_save_evaluate(evaluation["ignore_keys"])
            is_over = trainer.control.should_training_stop
            if evaluation["after"] == "on_step_end" and (evaluation["ends_epoch"] or is_over):
                trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
                self._log_save_evaluate(evaluation["ignore_keys"])
        self.script.after_resumed_evaluation()
        self.is_over = trainer.control.should_training_stop
        if self.is_over:
            # No step will follow to add the unlogged loss to the total.
            vars(trainer)["_total_loss_scalar"] = getattr(trainer, "_total_loss_scalar", 0.0) + self.unlogged_loss
        if self.is_over and hasattr(trainer, "_run_epoch"):
            self.undo.enter_context(patched(trainer, _run_epoch=lambda *_, **__: None))
        if evaluation["ends_epoch"]:
            tracker.skip_to_next_epoch()

    def _log_save_evaluate(self, ignore_keys: Any) -> None:
        """Calls `_maybe_log_save_evaluate`, whose parameters differ between versions.

        The loss is not logged again, so none is passed.
        """
        import inspect

        trainer = self.trainer
        known = {"model": trainer.model_wrapped, "epoch": int(trainer.state.epoch), "start_time": time.time()}
        known["ignore_keys_for_eval"] = ignore_keys
        # Read the base class's signature, since a subclass's method may take `*args`.
        own = sys.modules["transformers.trainer"].Trainer._maybe_log_save_evaluate
        required = [it.name for it in inspect.signature(own).parameters.values() if it.default is it.empty]
        trainer._maybe_log_save_evaluate(*map(known.get, required[1:]))

    def get_batches(self, batches: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_over:
            return [], None
        if self.tracker is not None:
            if self.saved:
                self.while_resuming.close()
                self._load_rng_state(self.checkpoint)
                self.script.end_resume(batches)
                self.used, self.saved = self.saved["data"]["used"], None
            elif self.trainer.state.global_step > 0:
                self.session.between_steps(self.trainer.state.global_step, self._save)
        result = self._get_batches(batches, *args, **kwargs)
        self.used += len(result[0])
        return result

    def _save(self, directory: str) -> dict[str, Any]:
        assert self.tracker is not None
        trainer, inexact_reasons = self.trainer, []
        evaluation = dict(self.evaluation or {})
        captured = evaluation.pop("captured", None) or self.script.capture(self.used + self.skipped)
        if self.skipped:
            captured["data"].update(workers={}, ahead={}, order=None)
            inexact_reasons.append(
                "it was saved during an epoch that the script had resumed from its own checkpoint, "
                "so random augmentation differs"
            )
        for reason in [*self.tracker.inexact_reasons(), *inexact_reasons]:
            report.inexact_resume(reason)
        # This save must not rotate out the user's checkpoints, be uploaded, or replace the best checkpoint.
        private = {"save_total_limit": None, "push_to_hub": False, "save_strategy": "no"}
        settings = patched(trainer.args, output_dir=directory, save_only_model=False, **private)
        with settings, huggingface_shards.by_rank(trainer):
            trainer._save_checkpoint(trainer.model_wrapped, None)
        if trainer.args.should_save and not os.path.isdir(f"{directory}/checkpoint-{trainer.state.global_step}"):
            raise FileNotFoundError(f"{type(trainer).__name__} wrote no checkpoint where it was asked to")
        callbacks = [(type(it).__name__, it.state().get("attributes", {})) for it in self._stateful_callbacks()]
        return self.script.write(directory, captured) | {
            "callbacks": callbacks,
            "evaluation": evaluation,
            "epoch": self.epoch,
            "losses": self._losses(),
            INEXACT_REASONS_KEY: inexact_reasons,
        }
