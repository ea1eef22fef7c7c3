"""What is known of one data set's batches, over all passes."""

from __future__ import annotations

import itertools
from typing import Any

from . import longest_batch, series, state
from .arguments import NotReplayable
from .templates import Template

# Copies are served after this many batches with none larger. The first count applies if the survey of the data set
# explains the batches' sizes, and the second if it does not.
STEADY_BATCHES, VARIED_BATCHES = 4, 32
# A device's level may creep by this much for each batch, as it does where a job keeps its losses.
DEVICE_NOISE_BYTES = 16 << 10


class BatchHistory:
    def __init__(self) -> None:
        self.survey: longest_batch.Survey | None = None
        self.state = state.State("__getitem__", "__getitems__", "__call__")
        self.last_state: Any = None
        self.served = self.passes = self.counted = 0
        self.checked_at = 0
        # The allocations that had been made when a batch was last really loaded.
        self.loaded_at = 0
        self.host: list[int] = []
        self.levels: list[int] = []
        # Templates of batches, keyed by their tensors' shapes. Each comes with its number of samples.
        self.templates: dict[tuple[int, ...], tuple[int | None, Template]] = {}
        self.largest = self.since_largest = self.loaded = 0
        self.is_copyable, self.is_copied = True, False
        self.steady_at: int | None = None

    def observe(self, batch: Any, samples: int | None, is_usual: bool) -> None:
        """Records a loaded batch. `is_usual` marks an ordinary one, in a training pass that awaits its longest."""
        self.loaded += 1
        self.host = [*self.host[-4:], series.host_bytes()]
        try:
            template = Template(batch) if self.is_copyable else None
        except NotReplayable:
            self.is_copyable, template = False, None
        if template is None:
            return
        is_largest = template.elements > self.largest
        self.largest, self.since_largest = (
            max(self.largest, template.elements),
            (self.since_largest + 1) * (not is_largest),
        )
        if is_usual:
            self.since_largest = 0
        else:
            self.templates[template.numbers] = samples, template
            if len(self.templates) > self._explained() + 1:
                del self.templates[min(self.templates, key=lambda it: self.templates[it][1].elements)]

    def _explained(self) -> int:
        return max(len(self.survey.longest) if self.survey else 0, 1)

    def is_steady(self, is_training: bool, length: int | None) -> bool:
        """Whether further batches would show nothing new."""
        if length is not None and self.loaded >= length and self.since_largest >= min(STEADY_BATCHES, length):
            return True
        longest, is_conclusive = self.survey or ([], False)
        is_varied = len(self.templates) > self._explained()
        # Only training is given the longest batches. Otherwise, or if they are unknown, the whole pass must be seen.
        if (longest and not is_training) or (not is_conclusive and (longest or is_varied)):
            return False
        return self.since_largest >= (STEADY_BATCHES if is_conclusive and not is_varied else VARIED_BATCHES)

    def is_keeping(self) -> bool:
        """Whether the job keeps memory from each batch. Repeating the longest batch would overstate that growth."""
        return len(self.levels) > 8 and all(b - a > DEVICE_NOISE_BYTES for a, b in itertools.pairwise(self.levels))

    def copy(self, samples: int) -> Template | None:
        fitting = [it for count, it in self.templates.values() if count == samples]
        fitting = sorted(fitting, key=lambda it: -it.elements)[: self._explained()]
        return fitting[self.served % len(fitting)] if fitting else None
