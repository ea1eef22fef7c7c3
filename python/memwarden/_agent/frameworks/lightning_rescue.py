"""Saving and resuming Lightning's Trainer."""

from __future__ import annotations

import os
import signal
import sys
import warnings
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import wraps
from operator import attrgetter
from types import ModuleType
from typing import Any

from ..core.patching import patched
from ..progress.steps import count
from ..rescue import contents, report, rng, training
from ..rescue.data_check import LATE
from ..rescue.dataloader import LoaderTracker
from ..rescue.owners import FRAMEWORKS, package_of
from ..rescue.script import Script
from ..rescue.training import Training
from .lightning_logs import EpochSums, epoch_sums, log_arguments, merge_epoch_sums, restore_epoch_sums
from .pytorch import model_bytes

CHECKPOINT = "lightning.ckpt"
# Rescue patches or calls these, and other versions may lack them.
REQUIRED_ATTRIBUTES = (
    "_checkpoint_connector._restore_modules_and_callbacks",
    "_checkpoint_connector.dump_checkpoint",
    "_signal_connector._original_handlers",
    "fit_loop._load_combined_loader_states",
    "_run_sanity_check",
    "fit_loop.on_iteration_done",
    "fit_loop.on_run_start",
    "fit_loop.epoch_loop.on_run_start",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop.val_loop._evaluation_step",
)
# These write a whole checkpoint into memory first, which a job near its limit can't afford.
BUFFERING_WRITERS = ("TorchCheckpointIO", "AsyncCheckpointIO")
# Saving from a device copies one tensor at a time to the host, and few tensors exceed a quarter of the weights.
LARGEST_TENSOR_SHARE = 0.25


def wrap_run(module: ModuleType) -> None:
    run = module.Trainer._run

    @wraps(run)
    def run_stage(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.state.fn != "fit" or trainer.fast_dev_run:
            return run(trainer, *args, **kwargs)
        if not _is_supported_version(trainer):
            training.begin("Lightning", unsupported="saving needs Lightning 2.5 or later")
            return run(trainer, *args, **kwargs)
        with ExitStack() as undo:
            fit = RescuedFit(trainer, undo)
            result = run(trainer, *args, **kwargs)
            if fit.session is not None:
                fit.session.end(completed=True)
            return result

    module.Trainer._run = run_stage


def _is_supported_version(trainer: Any) -> bool:
    try:
        attrgetter(*REQUIRED_ATTRIBUTES)(trainer)
    except AttributeError:
        return False
    return True


def _why_unsupported(trainer: Any) -> str | None:
    if trainer.strategy.restore_checkpoint_after_setup:
        return f"{type(trainer.strategy).__name__} is not supported"
    if "dataloader_iter" in getattr(
        getattr(trainer.lightning_module.training_step, "__code__", None), "co_varnames", ()
    ):
        return "its training_step fetches its own batches"
    return None


def _needs_its_steps_outputs(module: Any) -> bool:
    """`on_train_epoch_end` often stacks a list that the steps have filled, and would raise on an empty one."""
    has_own_hook = package_of(type(module).on_train_epoch_end) not in FRAMEWORKS
    return has_own_hook and any(type(it) is list and it for name, it in vars(module).items() if name[0] != "_")


class RescuedFit:
    """One call of `fit`. It saves just before a step's first batch is fetched, when every counter of the loops is at
    rest. So a resume has nothing to repair, and Lightning's guesses at what a checkpoint interrupted are switched off.

    It saves just before a step's first batch is fetched, when no loop counter is half updated. So a resume has nothing
    to repair, and Lightning's guesses at what a checkpoint interrupted are switched off.

    It also saves before and between a validation's batches, with the state from the start of that validation. A resume
    then validates first.
    """

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self.trainer, self.undo = trainer, undo
        self.session: Training | None = None
        self.script: Script
        # The random state and the epoch in which the training loader was made.
        self.loader_made: dict[str, Any] = {}
        self.saved: dict[str, Any] | None = None
        self.tracker: LoaderTracker | None = None
        self.has_advanced = False
        self.epoch_sums: EpochSums = {}
        # What a save would record of the current validation, and the metrics that rescue logged on the script's behalf.
        self.validation: dict[str, Any] | None = None
        self.restored_metrics: list[str] = []
        self.while_resuming = undo.enter_context(ExitStack())
        connector, self.loop = trainer._checkpoint_connector, trainer.fit_loop.epoch_loop
        self._restore = connector._restore_modules_and_callbacks
        undo.enter_context(patched(connector, _restore_modules_and_callbacks=self.restore))

    def restore(self, *args: Any, **kwargs: Any) -> None:
        """Begins the rescue. This is the first hook with a process group, and the last that can choose a checkpoint."""
        trainer, loop = self.trainer, self.loop
        root = str(trainer.default_root_dir)
        own_directory = None if "://" in root else os.path.join(root, ".memwarden")
        own_checkpoint = next(iter((*args, *kwargs.values())), None)
        self.session = session = training.begin("Lightning", own_directory, _why_unsupported(trainer), own_checkpoint)
        if session is not None:
            self.undo.callback(session.end)
            self.script = Script(session, self._parts)
            self.undo.callback(self.script.close)
            self._run, self._start_training = trainer.fit_loop.run, trainer.fit_loop.on_run_start
            self.undo.enter_context(patched(trainer.fit_loop, on_run_start=self.start_training))
            self._check_sanity = trainer._run_sanity_check
            self.undo.enter_context(patched(trainer, _run_sanity_check=self.check_sanity))
            self._start_epoch, self._advance = loop.on_run_start, loop.advance
            self._setup_data = trainer.fit_loop.setup_data
            self.undo.enter_context(patched(trainer.fit_loop, run=self.run, setup_data=self.setup_data))
            self.undo.enter_context(patched(loop, on_run_start=self.start_epoch, advance=self.advance))
            self._validate, self._validation_step = loop.val_loop.run, loop.val_loop._evaluation_step
            self.undo.enter_context(patched(loop.val_loop, run=self.validate, _evaluation_step=self.validation_step))
        if session is None or session.resume is None:
            self._restore(*args, **kwargs)
            return
        self.saved = self.script.saved
        assert self.saved is not None
        # The warning applies only to Lightning's own resume. Here the loader continues with its next batch.
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
        # A new attempt may log to a new version's directory. The best checkpoints so far are in the old one.
        for callback, directory in zip(trainer.checkpoint_callbacks, self.saved["folders"], strict=False):
            if directory is not None:
                callback.dirpath = directory
        options = {"weights_only": False} if "weights_only" in self._restore.__code__.co_varnames else {}
        self._restore(os.path.join(session.resume, CHECKPOINT), **options)

    def _buffering_writer(self) -> Any:
        writer = self.trainer.strategy.checkpoint_io
        return writer if type(writer).__name__ in BUFFERING_WRITERS else None

    def run(self) -> None:
        assert self.session is not None
        size = model_bytes(self.trainer.lightning_module)
        largest_tensor = min(size.weights_on_device, int(size.weights * LARGEST_TENSOR_SHARE))
        memory = size.checkpoint if self._buffering_writer() is None else largest_tensor
        handler = self.trainer._signal_connector._original_handlers.get(signal.SIGTERM)
        self.session.ready(memory, size.checkpoint, replaces_handler=not callable(handler))
        if self.saved and self.saved.get("validation") and self.loop.max_steps == self.trainer.global_step:
            # Otherwise Lightning would consider the fit done, and skip its last validation.
            self.while_resuming.enter_context(patched(self.loop, max_steps=self.loop.max_steps + 1))
        try:
            self._run()
        finally:
            self.session.end()

    def setup_data(self) -> None:
        """Lightning starts a loader as soon as it has made it, so the tracker must be told in between."""
        fit_loop = self.trainer.fit_loop
        if fit_loop._combined_loader is not None and not fit_loop._should_reload_train_dl:
            return
        load_states = fit_loop._load_combined_loader_states
        # The script may choose the loader's rows at random, so the loader is made again from the same random state.
        made = self.saved.get("loader_made") if self.saved else None
        if made:
            rng.restore(made["rng"])
        self.loader_made = made or {"rng": rng.capture(), "epoch": self.trainer.current_epoch}

        def start_tracking() -> None:
            sources, datamodule = fit_loop._combined_loader.flattened, self.trainer.datamodule
            # A data module that saves its own state may already have advanced its data, so the data can't be compared.
            can_check = datamodule is None or not datamodule.state_dict()
            source = sources[0] if len(sources) == 1 else sources
            self.tracker = self.script.follow_data(source, self._advance_counters, can_check=can_check)
            load_states()
            self.tracker.gives_no_batches = bool(self.saved) and not self._loaders_resume_themselves()
            self.tracker.new_epoch()

        with patched(fit_loop, _load_combined_loader_states=start_tracking):
            self._setup_data()
        if made:
            fit_loop._last_train_dl_reload_epoch = made["epoch"]
        if self.tracker is not None:
            self.tracker.follows_iterators = False

    def _advance_counters(self) -> None:
        type(self.trainer).global_step = type(self.trainer).current_epoch = LATE

    def _parts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        trainer = self.trainer
        stateful = [it for it in trainer.callbacks if it.state_dict()]
        callbacks = [it for it in trainer.callbacks if package_of(type(it)) not in FRAMEWORKS]
        starts = {"model": trainer.lightning_module, "callbacks": callbacks, "datamodule": trainer.datamodule}
        schedulers = [it.scheduler for it in trainer.lr_scheduler_configs]
        given = {
            f"restored {index}": it for index, it in enumerate([*trainer.optimizers, *schedulers, *trainer.loggers])
        }
        given |= {it.state_key: it for it in stateful}
        return starts, given | {"trainer": trainer}

    def _if_repeated(self) -> AbstractContextManager[None]:
        def load_weights() -> None:
            assert self.session is not None
            path = os.path.join(str(self.session.resume), CHECKPOINT)
            checkpoint = sys.modules["torch"].load(path, "cpu", weights_only=False, mmap=True)
            self.trainer.strategy.load_model_state_dict(checkpoint, self.trainer.lightning_module.strict_loading)

        return (
            self.script.repeating_hooks(self.trainer.optimizers, load_weights) if self.script.saved else nullcontext()
        )

    def check_sanity(self) -> None:
        """Runs the sanity check. Lightning skips it on a resume, so whatever it changes must be saved."""
        with self.script.not_repeated():
            self._check_sanity()

    def start_training(self) -> None:
        with self._if_repeated():
            self._start_training()
        self.script.begin()

    def start_epoch(self, fetcher: Any) -> None:
        assert self.tracker is not None
        validation = self.saved and self.saved.get("validation")
        while self.restored_metrics:
            self.loop._results.pop(self.restored_metrics.pop(), None)
        self.while_resuming.close()
        with patched(self.tracker, follows_iterators=True):
            self._start_or_resume_epoch(fetcher, self.tracker)
        if validation:
            self._finish_validation(validation, fetcher)

    def _finish_validation(self, validation: dict[str, Any], fetcher: Any) -> None:
        loop, self.trainer.should_stop = self.loop, validation["should_stop"]
        count.total = validation["total_steps"]
        with patched(loop, _should_check_val_fx=lambda *_: True):
            loop.on_advance_end(fetcher)
        if loop.done:
            self.restored_metrics = [key for key in validation["log_arguments"] if key not in loop._results]
            restore_epoch_sums(loop, self.epoch_sums, validation["log_arguments"])

    def validate(self) -> Any:
        self.validation = self._validation_to_save()
        try:
            self._save_if_asked_in_validation()
            return self._validate()
        finally:
            self.validation = None

    def _validation_to_save(self) -> dict[str, Any] | None:
        trainer, loop, model = self.trainer, self.loop, self.trainer.lightning_module
        # Gradients that are being accumulated are in no checkpoint.
        if not self.has_advanced or self.tracker is None or loop._should_accumulate():
            return None
        ends_epoch = loop._is_training_done or trainer.should_stop
        if not (weights := contents.sample_of_weights(model)):
            return None
        if (captured := self.script.capture_before_evaluation(loop.batch_progress.current.ready)) is None:
            return None
        return {
            "can_resume": not (ends_epoch and _needs_its_steps_outputs(model)),
            "should_stop": trainer.should_stop,
            "total_steps": count.total,
            "log_arguments": log_arguments(loop),
            "progress": loop.val_loop.batch_progress.state_dict(),
            "weights": weights,
            "captured": captured,
        }

    def validation_step(self, *args: Any, **kwargs: Any) -> None:
        self._validation_step(*args, **kwargs)
        # Ranks may have different numbers of validation batches, so they could not agree on a batch to save at.
        if self.trainer.world_size == 1:
            self._save_if_asked_in_validation()

    def _save_if_asked_in_validation(self) -> None:
        if self.session is not None and self.validation is not None:
            step, model = self.trainer.global_step, self.trainer.lightning_module
            # `can_resume` may differ between ranks, but every rank must still take part in the check.
            weights = self.validation["weights"] if self.validation["can_resume"] else None
            self.session.in_evaluation(step, self._save, model, weights)

    def _start_or_resume_epoch(self, fetcher: Any, tracker: LoaderTracker) -> None:
        saved, self.saved = self.saved, None
        self.epoch_sums = dict(saved.get("epoch_sums", {})) if saved else {}
        if saved is None:
            if tracker.loader is None and self.trainer.current_epoch > 0:
                tracker.new_epoch()
            self._start_epoch(fetcher)
            return
        self._start_epoch(fetcher)
        trainer = self.trainer
        for loop in (trainer.fit_loop, self.loop, self.loop.val_loop):
            loop.on_iteration_done()
        trainer.callback_metrics.update(saved["metrics"])
        # No checkpoint has what these hooks set up for the epoch, so run them again. A callback that has state is
        # skipped, since its state was restored.
        with self._if_repeated():
            for callback in trainer.callbacks:
                if not callback.state_dict():
                    callback.on_train_epoch_start(trainer, trainer.lightning_module)
            calls = sys.modules[type(self.loop).__module__].call
            calls._call_lightning_module_hook(trainer, "on_train_epoch_start")

        tracker.gives_no_batches = False
        if self._loaders_resume_themselves():
            tracker.resume({**saved["data"], "used": 0, "order": None, "state": None})
        else:
            for reason in tracker.inexact_reasons():
                report.inexact_resume(reason)
            # The fetcher was started before its sampler knew the epoch, so start it again.
            fetcher.teardown()
            tracker.resume(saved["data"])
            tracker.new_epoch()
            iter(fetcher)
        self.script.end_resume(fetcher)

    def _loaders_resume_themselves(self) -> bool:
        return all(hasattr(source, "load_state_dict") for source in self.trainer.fit_loop._combined_loader.flattened)

    def advance(self, fetcher: Any) -> None:
        assert self.session is not None
        if self.has_advanced and self.loop.batch_progress.current.ready % self.trainer.accumulate_grad_batches == 0:
            self.session.between_steps(self.trainer.global_step, self._save)
        self.has_advanced = True
        self._advance(fetcher)
        if self.epoch_sums:
            merge_epoch_sums(self.loop, self.epoch_sums)

    def _save(self, directory: str) -> dict[str, Any]:
        assert self.tracker is not None
        trainer, torch = self.trainer, sys.modules["torch"]
        validation = dict(self.validation or {})
        captured = validation.pop("captured", None) or self.script.capture(self.loop.batch_progress.current.ready)
        for reason in () if self._loaders_resume_themselves() else self.tracker.inexact_reasons():
            report.inexact_resume(reason)
        path = os.path.join(directory, CHECKPOINT)
        # This avoids `trainer.save_checkpoint`: if rank 0 fails there, the other ranks wait at a barrier forever.
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        if validation:
            checkpoint["loops"]["fit_loop"]["epoch_loop.val_loop.batch_progress"] = validation["progress"]
        if self._buffering_writer() is None:
            trainer.strategy.save_checkpoint(checkpoint, path)
        elif trainer.is_global_zero:
            with open(path, "wb") as file:
                torch.save(checkpoint, file)
        for logger in trainer.loggers:
            logger.save()
        return self.script.write(directory, captured) | {
            "loader_made": self.loader_made,
            "validation": validation,
            "epoch_sums": {**self.epoch_sums, **epoch_sums(self.loop)},
            "metrics": {
                name: value.cpu() for name, value in trainer.callback_metrics.items() if torch.is_tensor(value)
            },
            "folders": [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks],
        }
