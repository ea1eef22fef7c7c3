"""An optimizer's step and the clipping before it, which are skipped while they would only repeat themselves."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..core.patching import around, wrapped
from ..progress import steps
from . import bill, compilers, findings, gradients, labels, lifetimes, native, progress, replay, values
from .progress import Round, Steps
from .samples import MIN_REAL_RUNS, Run

Closure = Callable[[], Any]
# A model of small tensors is really computed for this many steps at most, since that is slow.
MAX_COMPUTED_STEPS = 10


class Now:
    depth = 0
    # The job has made an optimizer, so backward passes are not its steps.
    has_optimizer = False
    # A trainer counts the steps itself.
    has_trainer = False
    # The agent's own count of steps at the time when a step was last noticed.
    counted = 0


class Record:
    """The real runs of one optimizer's step, or of clipping."""

    def __init__(self) -> None:
        self.calls = self.skipped = self.peak = 0
        # How often a step calls its closure.
        self.closure_calls = 0
        # Once a step has been skipped, small weights no longer have the values that the job would have given them.
        self.has_unknown_weights = False
        # For each set of gradients: its real runs, the round of the last, and that run.
        self.runs: dict[bytes, tuple[int, int, Run]] = {}

    def may_skip(self, key: bytes) -> bool:
        self.calls += 1
        count, last_round, run = self.runs.get(key, (0, 0, None))
        # An optimizer may test its count before or after adding to it.
        is_due = progress.is_round(self.calls) or progress.is_round(self.calls - 1)
        if run is None or count < MIN_REAL_RUNS or last_round != Round.number or is_due:
            return False
        return findings.plan["replays"] and not gradients.Pass.depth and native.may_replay(run.id, 1.0)

    def run(self, key: bytes, action: Callable[[], Any]) -> Any:
        run = Run()
        self.runs[key] = self.runs.get(key, (0,))[0] + 1, Round.number, run
        try:
            return action()
        finally:
            native.close_run(run.id)


_records: weakref.WeakKeyDictionary[Any, Record] = weakref.WeakKeyDictionary()
_clipping: defaultdict[Any, Record] = defaultdict(Record)


def _parameters(optimizer: Any) -> list[Any]:
    return [it for group in optimizer.param_groups for it in group["params"]]


def _catch_up(optimizer: Any, skipped: int) -> None:
    """Some optimizers do more from a certain step on, or every so many steps."""
    for entry in (*optimizer.param_groups, *optimizer.state.values()) if skipped else ():
        count = entry.get("step") if isinstance(entry, dict) else None
        if type(count) in (int, float) or (isinstance(count, torch.Tensor) and not count.is_cuda):
            entry["step"] += skipped


def name_blocks(optimizer: Any) -> None:
    weights = _parameters(optimizer)
    entries = [it for it in optimizer.state.values() if isinstance(it, dict)]
    bill.name_blocks("parameters", weights)
    bill.name_blocks("gradients", (it.grad for it in weights if it.is_leaf))
    bill.name_blocks("optimizer", (it for entry in entries for it in entry.values()))


def _step(step: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if Now.depth:
        return step(optimizer, *args, **kwargs)
    record, closure, loss = _records.setdefault(optimizer, Record()), args[0] if args else kwargs.get("closure"), None
    if callable(closure):
        if record.closure_calls != 1:
            return _step_with_closure(record, step, optimizer, closure, args, kwargs)
        # Lightning's closure has the forward and backward passes, which must run whether the step does or not.
        with torch.enable_grad():
            loss = closure()
        args, kwargs = _with_closure(lambda: loss, args, kwargs)
    key = bytes([it.grad is None for it in _parameters(optimizer)])
    is_skipped = record.may_skip(key)
    if (
        not record.has_unknown_weights
        and findings.plan["replays"]
        and (is_skipped or record.calls > MAX_COMPUTED_STEPS)
    ):
        record.has_unknown_weights = True
        for weight in _parameters(optimizer):
            if type(weight) in (torch.Tensor, torch.nn.Parameter):
                values.forget(weight)
    if is_skipped:
        record.skipped += 1
        # Only the gradients that were there at a peak can be taken for waste.
        if record.peak != (peak := native.shared[native.PEAK]):
            record.peak = peak
            lifetimes.note_uses(it.grad for it in _parameters(optimizer) if it.is_leaf)
        return loss
    _catch_up(optimizer, record.skipped)
    record.skipped = 0
    return record.run(key, lambda: _really_step(step, optimizer, args, kwargs))


@contextmanager
def stepping() -> Iterator[None]:
    Now.depth += 1
    replay.Now.is_forbidden += 1
    try:
        with labels.stage(labels.OPTIMIZER):
            yield
    finally:
        Now.depth -= 1
        replay.Now.is_forbidden -= 1


def _really_step(step: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
    with stepping():
        result = step(optimizer, *args, **kwargs)
    name_blocks(optimizer)
    return result


def _with_closure(closure: Closure, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return ((closure, *args[1:]), kwargs) if args else (args, {**kwargs, "closure": closure})


def _step_with_closure(record: Record, step: Any, optimizer: Any, closure: Closure, args: Any, kwargs: Any) -> Any:
    calls = 0

    def counted() -> Any:
        nonlocal calls
        calls += 1
        Now.depth, replay.Now.is_forbidden, labels.Now.stage = Now.depth - 1, replay.Now.is_forbidden - 1, None
        try:
            return closure()
        finally:
            Now.depth, replay.Now.is_forbidden = Now.depth + 1, replay.Now.is_forbidden + 1
            labels.Now.stage = native.shared[native.PHASE] = labels.OPTIMIZER

    result = _really_step(step, optimizer, *_with_closure(counted, args, kwargs))
    record.closure_calls = max(record.closure_calls, calls)
    return result


def _clip(clip: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For the functions that take parameters or gradients first, and give a norm or nothing."""
    if not args:
        return clip(**kwargs)
    tensors = [args[0]] if isinstance(args[0], torch.Tensor) else list(args[0])
    if not tensors or type(tensors[0]) not in (torch.Tensor, torch.nn.Parameter) or not tensors[0].is_cuda:
        return clip(tensors, *args[1:], **kwargs)
    key, record = bytes([it.is_leaf and it.grad is None for it in tensors]), _clipping[clip]
    if record.may_skip(key):
        return None if clip.__name__.endswith("with_norm_") else tensors[0].new_empty(())
    return record.run(key, lambda: clip(tensors, *args[1:], **kwargs))


def end_step() -> None:
    replay.awaiting_backward.clear()
    progress.end_step()


def notice_step() -> None:
    """The agent's own count knows that several optimizers may share a step."""
    if not (torch.compiler.is_compiling() or Now.has_trainer) and steps.count.step != Now.counted:
        Now.counted = steps.count.step
        end_step()
        progress.has_shown_enough()


def after_backward() -> None:
    """A loop that updates its weights by hand has no other sign of a step."""
    if not (Now.has_optimizer or Now.has_trainer):
        for awaiting in replay.awaiting_backward if progress.is_early(Steps.count) else ():
            awaiting.name_blocks()
        end_step()
        progress.has_shown_enough()


def install() -> None:
    @around(torch.optim.Optimizer, "__init__", required=True)
    def _(create: Any, /, *args: Any, **kwargs: Any) -> None:
        Now.has_optimizer = True
        create(*args, **kwargs)

    # Every optimizer's class has its `step` wrapped by this, for the hooks.
    @around(torch.optim.Optimizer, "profile_hook_step", required=True)
    def _(add_hooks: Any, step: Any) -> Any:
        return add_hooks(wrapped(step, compilers.unless_compiled(_step)))

    torch.optim.Optimizer.profile_hook_step = staticmethod(torch.optim.Optimizer.profile_hook_step)  # type: ignore[method-assign]

    for name in ("clip_grad_norm_", "get_total_norm", "clip_grads_with_norm_"):
        around(torch.nn.utils, name)(compilers.unless_compiled(_clip))
