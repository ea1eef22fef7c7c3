"""Helpers that the rehearsals of all inference engines share."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from . import findings, groups, labels, replay


def is_command(package: str) -> bool:
    """The engine's own program was started, and not a script that uses it."""
    module = getattr(sys.modules["__main__"].__spec__, "name", "")
    return package in (os.path.basename(sys.argv[0]), module.partition(".")[0])


def require_devices(count: int) -> None:
    if count > findings.devices > 0:
        findings.stop({"cannot_tell": f"the engine is set to use {count} devices; give --gpus {count}"})


def run_every_rank() -> None:
    """Makes every rank run, since an engine treats a worker that exits as one that has failed."""
    findings.plan["ranks"], groups.Groups.meet = list(range(findings.devices)), True


def in_phase(phase: int) -> Callable[..., Any]:
    """A wrapper for `around`. An engine measures and captures its own work, so none of that is replayed."""

    def wrapper(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        was_in_engine, labels.Now.is_in_engine = labels.Now.is_in_engine, True
        replay.Now.is_forbidden += 1
        try:
            with labels.stage(phase):
                return method(*args, **kwargs)
        finally:
            replay.Now.is_forbidden -= 1
            labels.Now.is_in_engine = was_in_engine

    return wrapper


def in_fork(action: Callable[[], Any]) -> Any:
    """Gives the action's result, or raises its error as text."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            outcome = pickle.dumps((action(), None))
        except BaseException as error:
            outcome = pickle.dumps((None, repr(error)))
        with open(writer, "wb") as file:
            file.write(outcome)
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as answer:
        result, failure = pickle.load(answer)
    os.waitpid(child, 0)
    if failure:
        raise RuntimeError(failure)
    return result
