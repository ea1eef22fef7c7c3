"""Saving and resuming a plain loop through its `Guard`."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import rng, training

# Existing saves use this name for the key.
RNG_STATE_KEY = "chance"


class Loop:
    def __init__(self, save: Callable[[Path], object], total_steps: int | None) -> None:
        self.save, self.total_steps = save, total_steps
        self.session = training.begin("its Guard")

    def start(self, load: Callable[[Path], object], save_bytes: int) -> int:
        """Gives the number of steps already done."""
        if (session := self.session) is None:
            return 0
        if session.resume:
            load(Path(session.resume, "state"))
            rng.restore(session.rank_state()[RNG_STATE_KEY])
        session.ready(save_bytes, 0)
        return session.step

    def step(self, step: int) -> None:
        if self.session is not None and (self.total_steps is None or step < self.total_steps):
            self.session.between_steps(step, self._save)

    def end(self, completed: bool) -> None:
        if self.session is not None:
            self.session.end(completed)

    def _save(self, directory: str) -> dict[str, Any]:
        state = rng.capture(devices=True)
        os.makedirs(own := Path(directory, "state"), exist_ok=True)
        self.save(own)
        return {RNG_STATE_KEY: state}
