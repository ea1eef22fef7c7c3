"""What the real runs of one kind of call have shown, and whether that covers another call."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import findings, gradients, native, series
from .progress import Round, is_round
from .sizes import Numbers, Rule
from .templates import Template

# The first run allocates things that later runs reuse, so only the second is typical.
MIN_REAL_RUNS = 2
MAX_SAMPLES, RULE_SAMPLES = 512, 8
# Without gradients, as in generation, a call may be this many times the size of the largest that ran.
MAX_SCALE = 1.125


class Run:
    """The stand-in's record of a real run."""

    def __init__(self) -> None:
        self.id = native.begin_run()

    def __del__(self, forget: Callable[[int], None] = native.forget_run) -> None:
        forget(self.id)


class Sample(NamedTuple):
    """What one real run has shown."""

    size: Numbers
    elements: int
    template: Template
    run: Run
    # The container and the key of each change that it made to its arguments.
    changes: list[tuple[int, Any]]
    # The inputs that its graph saved.
    saved: list[int]
    # The attributes in which it left tensors of its own making, as `State.tensor_ids` names them.
    stored: list[tuple[int, str]]


class Kind:
    """Calls that differ only in their sizes."""

    def __init__(self, module: Any) -> None:
        self.samples: dict[Numbers, Sample] = {}
        # The samples that no other sample exceeds in every dimension.
        self.largest: list[Sample] = []
        self.rule: Rule | None = None
        self.calls = self.real_runs = 0
        self.round = -1
        self.gradients = gradients.Gradients(module) if isinstance(module, torch.nn.Module) else None
        # For recent real runs: their blocks' serial numbers, what may rightly outlive them, and the backward count.
        self.earlier: deque[tuple[int, int, int, int]] = deque(maxlen=2)
        self.host: list[int] = []

    def add(self, sample: Sample) -> None:
        self.samples.pop(sample.size, None)
        self.samples[sample.size], self.rule = sample, None
        if len(self.samples) > MAX_SAMPLES:
            del self.samples[next(iter(self.samples))]
        self.largest = [it for it in self.largest if not is_within(it.size, sample.size)]
        if not any(is_within(sample.size, it.size) for it in self.largest):
            self.largest.append(sample)

    def _predict(self, size: Numbers) -> tuple[Sample, Numbers] | None:
        if (exact := self.samples.get(size)) is not None:
            return exact, exact.template.numbers
        latest = next(reversed(self.samples.values()))
        if self.rule is None:
            alike = [it for it in self.samples.values() if it.template.form == latest.template.form][-RULE_SAMPLES:]
            self.rule = Rule([it.size for it in alike], [it.template.numbers for it in alike])
        numbers = self.rule.predict(size)
        return None if numbers is None else (latest, numbers)

    def choose(self, size: Numbers) -> tuple[Sample, Numbers, Sample] | None:
        """If a call may be replayed: the sample and the numbers for its result, and the sample for its memory."""
        self.calls += 1
        if self.real_runs < MIN_REAL_RUNS or self.round != Round.number or is_round(self.calls):
            return None
        if self.gradients is not None and self.gradients.are_sparse:
            return None
        # On the host only a real run shows what a call leaks.
        if not findings.has_gpu and series.is_rising(self.host, series.HOST_NOISE_BYTES):
            return None
        if (predicted := self._predict(size)) is None:
            return None
        candidates = [(it, 0.0) for it in self.largest if it.size != size and is_within(size, it.size)]
        if size in self.samples:
            candidates.append((self.samples[size], 1.0))
        elif not candidates and not torch.is_grad_enabled():
            scale = max(
                [new / old for new, old in zip(size, self.largest[-1].size, strict=True) if new > old > 0] or [2]
            )
            candidates = [(self.largest[-1], scale)] if scale <= MAX_SCALE else []
        for sample, scale in reversed(candidates):
            if native.may_replay(sample.run.id, scale):
                return *predicted, self.samples.get(size, sample)
        return None

    def has_leaked(self) -> bool:
        """Whether blocks of the run before last are still there, and neither its results nor its graph hold them."""
        if len(self.earlier) < 2:
            return False
        first, last, allowed, backward_count = self.earlier[0]
        may_hold_graph = torch.is_grad_enabled() and backward_count == gradients.Pass.count
        return not may_hold_graph and native.surviving_bytes(first, last) > allowed


def is_within(size: Numbers, other: Numbers) -> bool:
    return all(map(operator.le, size, other))
