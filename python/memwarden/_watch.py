"""A callback's line to the watcher: the supervisor's under `memwarden run`, or else one that it starts."""

import os
import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

from memwarden import _native

_SUPERVISORS_AGENT, _OWN_AGENT = "_memwarden_agent", "memwarden._agent"


def is_disabled() -> bool:
    return os.environ.get("MEMWARDEN_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


class Line:
    """Speaks through an agent's modules. The supervisor's agent counts a trainer's steps by itself."""

    def __init__(self, agent: str, watcher: "_native.NodeWatcher | None", *, recorded: bool) -> None:
        modules: list[Any] = [import_module(f"{agent}.{name}") for name in ("link", "steps")]
        self.link, self._steps = modules
        self._steps.REPORTERS["devices"] = import_module(f"{agent}.devices").report
        self.recorded = recorded
        self.advance: Callable[[int], None] | None = None
        self._watcher = watcher
        if watcher is not None:
            self.link.folder = watcher.link
            self._steps.count = self._steps.Count()
            self.link.send("importing", {"expects_steps": True})
            # A trainer that raises may call no hook.
            weakref.finalize(self, _finish, watcher, os.getpid(), False)
        self._pid = os.getpid()

    def count_steps(self, total: int | None) -> None:
        self.advance = self.link.guarded(self._steps._advance)
        self._steps.count.trainer_counts, self._steps.count.total = True, total

    def close(self, completed: bool) -> None:
        if self.advance is not None:
            self.link.guarded(self._steps.flush)()
            self._steps.count.trainer_counts = False
        if self._watcher is not None:
            _finish(self._watcher, self._pid, completed)


def _finish(watcher: "_native.NodeWatcher", pid: int, completed: bool) -> None:
    # A forked child has no watcher's thread to wait for.
    if pid == os.getpid():
        watcher.finish(completed)


def connect(total_steps: int | None, threshold: float, out: str | None, *, start: bool, counts: bool) -> Line | None:
    """With `start`, starts this node's watcher if there is none. With `counts`, no agent knows the caller's steps."""
    if sys.platform != "linux":
        return None
    if f"{_SUPERVISORS_AGENT}.start" in sys.modules:
        line = Line(_SUPERVISORS_AGENT, None, recorded=True)
    elif f"{_OWN_AGENT}.rescue" in sys.modules:
        line = Line(_OWN_AGENT, None, recorded=True)
    elif start and not _native.is_supervised():
        out = out or os.environ.get("MEMWARDEN_OUT") or None
        command = [word.encode(errors="replace").decode() for word in sys.orig_argv]
        watcher = _native.NodeWatcher(_job(), command, threshold, os.environ.get("MEMWARDEN_LIMIT") or None, out)
        line, counts = Line(_OWN_AGENT, watcher, recorded=out is not None), True
    else:
        return None
    if counts:
        line.count_steps(total_steps)
    return line


def _job() -> str:
    """The same in every rank of one job, and in no other job on this node."""
    distributed = sys.modules.get("torch.distributed")
    grouped = "RANK" in os.environ or (distributed and distributed.is_available() and distributed.is_initialized())
    if grouped and "MASTER_PORT" in os.environ:
        return f"{os.environ.get('MASTER_ADDR')} {os.environ['MASTER_PORT']}"
    return f"{os.getpid()} {os.stat('/proc/self/ns/pid').st_ino}"
