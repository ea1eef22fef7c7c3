"""Stacks, in the form that is sent to the watcher."""

from __future__ import annotations

import os
from typing import Any

from .. import PACKAGE

# Enough to reach from inside PyTorch out to the user's code.
MAX_FRAMES = 24

Frames = list[tuple[str, int, str]]


def place(frame: Any, line: int | None) -> tuple[str, int, str]:
    file = frame.f_code.co_filename
    return file if file.startswith("<") else os.path.abspath(file), line or 0, frame.f_code.co_name


def stack(frame: Any) -> Frames:
    """Returns a stack, innermost frame first, without the agent's own frames."""
    frames = []
    while frame is not None:
        if not str(frame.f_globals.get("__package__")).startswith(PACKAGE):
            frames.append(place(frame, frame.f_lineno))
        frame = frame.f_back
    return frames
