"""A callback's connection to the watcher: the supervisor's under `memwarden run`, or else one that it starts."""

import os
import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from memwarden import _native, _node
from memwarden._agent import api as own_agent

_SUPERVISOR_AGENT = "_memwarden_agent"


def is_disabled() -> bool:
    return os.environ.get("MEMWARDEN_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


def _agents() -> list[Any]:
    """Each agent's `api`, the supervisor's first."""
    if _SUPERVISOR_AGENT not in sys.modules:
        return [own_agent]
    name = f"{_SUPERVISOR_AGENT}.api"
    if not find_spec(name) or import_module(name).VERSION != own_agent.VERSION:
        raise ImportError(
            "the `memwarden` command that runs this job is from another release than the Python package; "
            "install the same release of both"
        )
    return [import_module(name), own_agent]


def rescuing_agent() -> Any:
    """The agent of `memwarden run --rescue` or of a Ray worker, or None."""
    try:
        return next((agent for agent in _agents() if agent.is_enabled(agent.RESCUE)), None)
    except ImportError:
        # `connect` reports this error.
        return None


class Connection:
    """`advance` takes each step's number, and is None where the agent counts steps by itself."""

    def __init__(self, agent: Any, membership: _node.Membership | None, *, recorded: bool) -> None:
        self.agent, self.recorded, self._membership = agent, recorded, membership
        self.advance: Callable[[int], None] | None = None
        agent.report_devices()
        if membership is not None:
            # A trainer that raises may call no hook.
            weakref.finalize(self, membership.leave, False)
            agent.expect_steps()

    def count_steps(self, total: int | None) -> None:
        self.advance = self.agent.start_counting(total)

    def close(self, completed: bool, error: BaseException | None) -> None:
        if self.advance is not None:
            self.agent.stop_counting()
        if self._membership is not None:
            self._membership.leave(completed, error)


def connect(
    total_steps: int | None, threshold: float, out: str | None, *, start: bool, counts: bool
) -> Connection | None:
    """With `start`, starts this node's watcher if there is none. With `counts`, no hook knows the caller's steps."""
    if sys.platform != "linux":
        return None
    if running := next((agent for agent in _agents() if agent.is_enabled(agent.STEPS)), None):
        connection = Connection(running, None, recorded=True)
    elif start and not _native.is_supervised():
        out = out or os.environ.get("MEMWARDEN_OUT") or None
        command = [word.encode(errors="replace").decode() for word in sys.orig_argv]
        settings = _node.Settings(_node.job_name(), command, out, threshold, warns_of_devices=True)
        membership = _node.Membership(settings, own_agent.EVIDENCE)
        connection, counts = Connection(own_agent, membership, recorded=out is not None), True
    else:
        return None
    if counts:
        connection.count_steps(total_steps)
    return connection
