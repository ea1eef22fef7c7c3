"""Surviving a scheduler's SIGTERM for long enough to save. Slurm sends it to every process at once."""

from __future__ import annotations

import os
import signal
import threading
from typing import Any

from ..core import link
from . import state

# The supervisor got the signal at the same moment, if it was meant for the whole job.
SUPERVISOR_TIMEOUT_S = 1.0


class SigtermHandler:
    def __init__(self, replaceable: bool) -> None:
        """`replaceable` is for a framework's own handler, which would stop without saving."""
        self.previous: Any = signal.getsignal(signal.SIGTERM)
        self.deferred = False
        if self.previous != signal.SIG_DFL and not replaceable:
            link.log("the job handles SIGTERM itself, so SIGTERM will not lead to a save")
            state.put(state.HANDLES_SIGTERM)
        elif threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.handle)
            os.register_at_fork(after_in_child=self.restore)

    def handle(self, number: int, frame: object) -> None:
        self.deferred = True
        if not state.wait_for(state.TERMINATE, SUPERVISOR_TIMEOUT_S):
            self.release()

    def restore(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self.handle:
            signal.signal(signal.SIGTERM, self.previous)

    def release(self) -> None:
        """Restores the previous handler, and raises a deferred SIGTERM that led to no save."""
        self.restore()
        if self.deferred:
            self.deferred = False
            signal.raise_signal(signal.SIGTERM)


def ignore_in_worker() -> None:
    """Ignores SIGTERM in a data worker, whose death would make its trainer raise in the middle of the save."""
    import multiprocessing

    parent = multiprocessing.parent_process()
    if parent is not None and state.has(state.saver(parent.pid)) and not state.has(state.HANDLES_SIGTERM):
        signal.signal(signal.SIGTERM, _worker_handler)


def _worker_handler(number: int, frame: object) -> None:
    """Does nothing. The trainer can still end the worker with SIGKILL."""
