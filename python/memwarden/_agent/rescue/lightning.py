"""Saving and resuming a Lightning Trainer.

It saves just before a step's first batch is fetched, when every counter of the loops is at rest. So a resume has
nothing to repair, and Lightning's guesses at what a checkpoint interrupted are switched off.
"""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from functools import wraps
from operator import attrgetter
from types import ModuleType
from typing import Any

from . import loaders, training
from .swaps import swapped, weight_bytes

CHECKPOINT = "lightning.ckpt"
NEEDED = (
    "_checkpoint_connector._restore_modules_and_callbacks",
    "_checkpoint_connector.dump_checkpoint",
    "_signal_connector._original_handlers",
    "fit_loop._load_combined_loader_states",
    "fit_loop.on_iteration_done",
    "fit_loop.epoch_loop.on_run_start",
)
# These write a whole checkpoint into memory first, which a job near its limit can't afford.
BUFFERING_WRITERS = ("TorchCheckpointIO", "AsyncCheckpointIO")


def install(module: ModuleType) -> None:
    run = module.Trainer._run

    @wraps(run)
    def run_stage(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.state.fn != "fit" or trainer.fast_dev_run:
            return run(trainer, *args, **kwargs)
        if not _is_known(trainer):
            training.begin("Lightning", obstacle="this version of Lightning is not supported")
            return run(trainer, *args, **kwargs)
        with ExitStack() as undo:
            fit = Fit(trainer, undo)
            result = run(trainer, *args, **kwargs)
            if fit.session is not None:
                fit.session.end(completed=True)
            return result

    module.Trainer._run = run_stage


def _is_known(trainer: Any) -> bool:
    try:
        attrgetter(*NEEDED)(trainer)
    except AttributeError:
        return False
    return True


def _obstacle(trainer: Any) -> str | None:
    if trainer.strategy.restore_checkpoint_after_setup:
        return f"{type(trainer.strategy).__name__} is not supported"
    if "dataloader_iter" in getattr(
        getattr(trainer.lightning_module.training_step, "__code__", None), "co_varnames", ()
    ):
        return "its training_step fetches its own batches"
    return None


class Fit:
    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self.trainer, self.undo = trainer, undo
        self.session: training.Training | None = None
        self.saved: dict[str, Any] | None = None
        self.feed: loaders.Feed | None = None
        self.moved = False
        connector, self.loop = trainer._checkpoint_connector, trainer.fit_loop.epoch_loop
        self._restore = connector._restore_modules_and_callbacks
        undo.enter_context(swapped(connector, _restore_modules_and_callbacks=self.restore))

    def restore(self, *args: Any, **kwargs: Any) -> None:
        """The first moment at which the ranks have a process group, and the last to choose a checkpoint."""
        trainer, loop = self.trainer, self.loop
        root = str(trainer.default_root_dir)
        beside = None if "://" in root else os.path.join(root, ".memwarden")
        self.session = session = training.begin("Lightning", beside, _obstacle(trainer))
        if session is not None:
            self.undo.callback(session.end)
            self._run = trainer.fit_loop.run
            self._start_epoch, self._advance = loop.on_run_start, loop.advance
            self._setup_data = trainer.fit_loop.setup_data
            self.undo.enter_context(swapped(trainer.fit_loop, run=self.run, setup_data=self.setup_data))
            self.undo.enter_context(swapped(loop, on_run_start=self.start_epoch, advance=self.advance))
        if session is None or session.resume is None:
            self._restore(*args, **kwargs)
            return
        self.saved = session.state()
        # A new try may log to a new version's folder. The best checkpoints so far are in the old one.
        for callback, folder in zip(trainer.checkpoint_callbacks, self.saved["folders"], strict=False):
            if folder is not None:
                callback.dirpath = folder
        trusting = {"weights_only": False} if "weights_only" in self._restore.__code__.co_varnames else {}
        self._restore(os.path.join(session.resume, CHECKPOINT), **trusting)

    def _writer(self) -> Any:
        writer = self.trainer.strategy.checkpoint_io
        return writer if type(writer).__name__ in BUFFERING_WRITERS else None

    def run(self) -> None:
        assert self.session is not None
        weights, on_device, checkpoint = weight_bytes(self.trainer.lightning_module)
        # Streamed from a device, one tensor at a time is on the host.
        memory = checkpoint if self._writer() is None else min(on_device, weights // 4)
        handler = self.trainer._signal_connector._original_handlers.get(15)
        self.session.ready(memory, checkpoint, replaces_handler=not callable(handler))
        try:
            self._run()
        finally:
            self.session.end()

    def setup_data(self) -> None:
        """Lightning starts a loader as soon as it has made it, so the feed must be told in between."""
        fit_loop = self.trainer.fit_loop
        load_states = fit_loop._load_combined_loader_states

        def follow() -> None:
            load_states()
            sources = fit_loop._combined_loader.flattened
            self.feed = loaders.Feed(sources[0] if len(sources) == 1 else sources)
            self.undo.callback(self.feed.close)
            self.feed.new_epoch()

        with swapped(fit_loop, _load_combined_loader_states=follow):
            self._setup_data()

    def start_epoch(self, fetcher: Any) -> None:
        feed, saved, self.saved = self.feed, self.saved, None
        assert feed is not None
        if saved is None:
            if feed.loader is None and self.trainer.current_epoch > 0:
                feed.new_epoch()
            self._start_epoch(fetcher)
            return
        self._start_epoch(fetcher)
        trainer = self.trainer
        for loop in (trainer.fit_loop, self.loop, self.loop.val_loop):
            loop.on_iteration_done()
        trainer.callback_metrics.update(saved["metrics"])
        # What these set up for the epoch is in no checkpoint. A callback that has state has had it restored.
        for callback in trainer.callbacks:
            if not callback.state_dict():
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        calls = sys.modules[type(self.loop).__module__].call
        calls._call_lightning_module_hook(trainer, "on_train_epoch_start")

        if all(hasattr(source, "load_state_dict") for source in fetcher.combined_loader.flattened):
            feed.resume({**saved["data"], "used": 0})
        else:
            for reason in feed.doubts():
                training.inexact(reason)
            # It was started before its sampler knew the epoch.
            fetcher.teardown()
            feed.resume(saved["data"])
            feed.new_epoch()
            iter(fetcher)
        feed.replay(fetcher)

    def advance(self, fetcher: Any) -> None:
        assert self.session is not None
        if self.moved and self.loop.batch_progress.current.ready % self.trainer.accumulate_grad_batches == 0:
            self.session.between_steps(self.trainer.global_step, self._save)
        self.moved = True
        self._advance(fetcher)

    def _save(self, folder: str) -> dict[str, Any]:
        assert self.feed is not None
        trainer, torch = self.trainer, sys.modules["torch"]
        data = self.feed.position(self.loop.batch_progress.current.ready)
        path = os.path.join(folder, CHECKPOINT)
        # Not `trainer.save_checkpoint`: if rank 0 fails there, the others wait at a barrier for ever.
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        if self._writer() is None:
            trainer.strategy.save_checkpoint(checkpoint, path)
        elif trainer.is_global_zero:
            with open(path, "wb") as file:
                torch.save(checkpoint, file)
        for logger in trainer.loggers:
            logger.save()
        return {
            "data": data,
            "metrics": {
                name: value.cpu() for name, value in trainer.callback_metrics.items() if torch.is_tensor(value)
            },
            "folders": [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks],
        }
