"""Putting the agent in place: at interpreter start under `memwarden run`, or later."""

from __future__ import annotations

import atexit
import os
import sys

from .. import PACKAGE, frameworks
from ..core import imports, link, packages, requests, waker
from ..core.hooks import EVIDENCE, FAILURE_REPORTERS, RESCUE, STEPS, Purpose
from ..progress import steps

# `errors` is loaded now, for a process that has run out of descriptors can import nothing.
from . import errors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..core.protocol import Request

# The purposes enabled for the current watcher. Hooks can't be removed, so others may still be installed.
_purposes: set[Purpose] = set()
_handlers_registered = False


def start(is_installed: bool) -> None:
    """Under `memwarden run`, before any of the job's code."""
    if not link.directory:
        return
    _enable(STEPS, EVIDENCE, *([RESCUE] if link.RESCUE_STATE_VARIABLE in os.environ else []))
    if RESCUE in _purposes:
        from ..rescue import seeds

        seeds.start()
        imports.enable(hooks=seeds.HOOKS)
    waker.start()
    link.send({"hello": {}})
    if "MEMWARDEN_REHEARSAL" in os.environ:
        from ..rehearsal import start as rehearsal

        rehearsal.start()
    if "MEMWARDEN_SPILL_CONTROL" in os.environ:
        from ..core import spill_forks

        spill_forks.install()
    if not is_installed:
        from . import children

        children.install()


def attach(directory: str, *purposes: Purpose) -> None:
    """For a process that has started a watcher, listening in `directory`."""
    if link.directory != directory:
        link.directory = directory
        steps.count.reset()
    packages.add_loaded()
    _enable(*purposes)
    link.send({"hello": {}})


def detach() -> None:
    """Until the next `attach`, nothing is sent or served."""
    link.directory = ""
    _purposes.clear()


def is_enabled(purpose: Purpose) -> bool:
    return purpose in _purposes


def _enable(*purposes: Purpose) -> None:
    global _handlers_registered
    if not _handlers_registered:
        _handlers_registered = True
        requests.HANDLERS.append(_serve)
        imports.watcher.add_frameworks(frameworks.REGISTRY, frameworks.load)
        os.register_at_fork(after_in_child=_after_fork)
        atexit.register(link.guarded(report_end))
        FAILURE_REPORTERS.append(link.guarded(report_end))
    imports.enable(*purposes)
    _purposes.update(purposes)


def _serve(request: Request) -> None:
    if "census" in request and request["census"]["pool"] != "host":
        from ..devices import device_census

        device_census.serve(request["census"]["pool"], max_bytes=request["census"]["max_bytes"])
    elif "census" in request:
        from .. import census

        census.serve(request["census"])
    else:
        from ..rescue import relief

        relief.serve(request["relief"]["pool"])


def _after_fork() -> None:
    steps.count.reset()
    link.forked = True
    requests.after_fork()


def report_end(error: BaseException | None = None) -> None:
    """Reports the last step, and the error that ended the training or the process."""
    if not link.directory:
        return
    steps.flush()
    error = getattr(sys, "last_value", None) if error is None else error
    if error is not None:
        errors.report(error)
        if device_errors := sys.modules.get(f"{PACKAGE}.devices.device_errors"):
            device_errors.report_fatal(error)
