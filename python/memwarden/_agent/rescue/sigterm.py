"""Surviving a scheduler's SIGTERM for long enough to save. Slurm sends it to every process at once."""

from __future__ import annotations

import os
import signal
import sys
import threading
from typing import Any

from . import desk

# The supervisor got the signal at the same moment, if it was meant for the whole job.
SUPERVISOR_HEARS_WITHIN_S = 1.0


class Shield:
    def __init__(self, replaceable: bool) -> None:
        """`replaceable` is for a framework's own handler, which would stop without saving."""
        self.pid = os.getpid()
        self.previous: Any = signal.getsignal(signal.SIGTERM)
        self.absorbed = False
        if self.previous != signal.SIG_DFL and not replaceable:
            desk.put("handles-sigterm")
        elif threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.handle)
            os.register_at_fork(after_in_child=self.restore)

    def handle(self, number: int, frame: object) -> None:
        self.absorbed = True
        if not desk.wait_for("terminate", SUPERVISOR_HEARS_WITHIN_S):
            self.lower()

    def restore(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self.handle:
            signal.signal(signal.SIGTERM, self.previous)

    def lower(self) -> None:
        """A signal that led to no save has its usual effect after all."""
        self.restore()
        if self.absorbed:
            self.absorbed = False
            signal.raise_signal(signal.SIGTERM)


def shield_worker() -> None:
    """A data worker's death would make its trainer raise in the middle of the save."""
    import multiprocessing

    parent = multiprocessing.parent_process()
    if parent is not None and desk.has(f"saver-{parent.pid}") and not desk.has("handles-sigterm"):
        signal.signal(signal.SIGTERM, _worker_handler)


def _worker_handler(number: int, frame: object) -> None:
    """Its trainer still ends it: see `end_by_force`."""


def end_by_force(iterator: Any) -> None:
    """Has `terminate` work on shielded workers. It was as abrupt before: PyTorch's handler calls `_exit`."""
    import weakref

    signal_handling = sys.modules["torch.utils.data._utils.signal_handling"]
    reference = weakref.ref(iterator)

    def terminator(pid: int) -> Any:
        def terminate() -> None:
            # PyTorch raises when a worker that it watches dies of a signal.
            if (owner := reference()) is not None and owner._worker_pids_set:
                signal_handling._remove_worker_pids(id(owner))
                owner._worker_pids_set = False
            try:
                if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                    os.kill(pid, signal.SIGKILL)
            except ChildProcessError:
                return

        return terminate

    for worker in iterator._workers:
        worker._popen.terminate = terminator(worker.pid)
