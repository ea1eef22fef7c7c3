"""The warning callback for the Hugging Face Trainer."""

import sys
from typing import Any

from memwarden._monitor import Monitor

try:
    from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, TrainerCallback
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "transformers":
        raise
    raise ImportError("MemoryWarningCallback needs transformers: pip install transformers", name=error.name) from None


class MemoryWarningCallback(Monitor, TrainerCallback):
    """Warns when host or device memory reaches a threshold or is heading for its limit.

    It checks at the first step and every `check_every_steps` after, and repeats a warning no sooner than
    `repeat_warning_steps` later. `out` is a folder to record to. `log_peaks` adds memory peaks to the Trainer's
    logs; `reset_peaks` lets it reset PyTorch's peak counters to measure them.
    """

    def on_train_begin(self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any) -> None:
        total = getattr(state, "max_steps", 0)
        self._start_run(
            total if isinstance(total, int) and total > 0 else None, logs=getattr(state, "is_world_process_zero", True)
        )
        if self.log_peaks:
            self._precede_loggers()

    def on_step_end(self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any) -> None:
        (self._run or self._join_run()).step(state.global_step)
        try:
            if control.should_evaluate or control.should_save:
                self._follow(control)
        except AttributeError:
            # Other trainers borrow this callback, and have no such flags.
            pass

    def on_step_begin(self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any) -> None:
        # Another callback may have called off an evaluation or a save.
        if self._run is not None and self._run.phase:
            self._run.enter("")

    def on_epoch_end(self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any) -> None:
        self._follow(control)

    def on_prediction_step(self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any) -> None:
        if self._run is not None:
            self._run.enter("eval")

    def on_evaluate(self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any) -> None:
        self._follow(control)

    def on_save(self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any) -> None:
        self._follow(control)

    def on_log(self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any) -> None:
        logs = kwargs.get("logs") or {}
        # Evaluation's logs are the very dict that `evaluate` returns, so its peaks wait for the next training log.
        if self._run is not None and "loss" in logs:
            # A phase entered at this step's end has yet to start.
            peaks = self._run.take_peaks(until_now=not self._run.phase)
            logs.update(peaks)
            if history := getattr(state, "log_history", None):
                history[-1].update(peaks)

    def on_train_end(self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any) -> None:
        self._stop_run()

    def _follow(self, control: Any) -> None:
        """The Trainer has no hook before an evaluation or a save, but its flags say which comes next."""
        if self._run is not None:
            evaluates, saves = getattr(control, "should_evaluate", False), getattr(control, "should_save", False)
            self._run.enter("eval" if evaluates else "save" if saves else "")

    def _precede_loggers(self) -> None:
        """The Trainer calls its loggers before a user's callbacks, too early to see what `on_log` adds.

        Hooks aren't given the list of callbacks, but their caller has it. Moving toward its front leaves the place
        of every callback not yet called unchanged, so the loop that is running over it is undisturbed.
        """
        frame: Any = sys._getframe(1)
        while frame is not None and frame.f_code.co_name != "call_event":
            frame = frame.f_back
        handler = frame and frame.f_locals.get("self")
        if isinstance(handler, CallbackHandler) and self in (callbacks := handler.callbacks):
            first = next(n for n, callback in enumerate(callbacks) if not isinstance(callback, DefaultFlowCallback))
            callbacks.insert(first, callbacks.pop(callbacks.index(self)))
