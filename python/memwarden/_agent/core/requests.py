"""Requests from the watcher.

A process's queue is a directory of symbolic links, whose targets are the requests. The process checks it at each step
and batch fetch. A process that does neither is woken instead (`waker.py`).
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident

from .. import PACKAGE
from . import link, stdlib
from .protocol import BETWEEN_STEPS_SUFFIX

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .protocol import Request

HANDLERS: list[Callable[[Request], None]] = []
serving_thread: int | None = None
# No request is served while this set has an entry.
holds: set[int] = set()
# The kinds of request whose modules are loaded. A kind is the start of a request's text, up to and with its pool.
_served: set[str] = set()


def pending() -> list[str]:
    """Returns the paths of the waiting requests, in the order in which to serve them."""
    queue = f"{link.directory}/requests-{os.getpid()}"
    try:
        return [f"{queue}/{name}" for name in sorted(os.listdir(queue))]
    except OSError as error:
        link.reraise_if_jobs(error)
        return []


def serve(between_steps: bool = True, on_jobs_thread: bool = True) -> None:
    global serving_thread
    if serving_thread is not None or holds:
        return
    serving_thread = get_ident()
    try:
        for path in pending():
            if between_steps or not path.endswith(BETWEEN_STEPS_SUFFIX):
                _serve_one(path, on_jobs_thread)
    finally:
        serving_thread = None


def _serve_one(path: str, on_jobs_thread: bool) -> None:
    try:
        text = os.readlink(path)
        is_census = text.startswith('{"census"')
        # Freeing memory runs finalizers and uses the thread's current device, so it needs the job's own thread.
        if not (is_census or on_jobs_thread):
            return
        if (kind := text.partition(",")[0]) not in _served and not stdlib.may_import():
            return
        # Remove the request before any import. Imports are slow, and the watcher would keep waking this process.
        os.unlink(path)
    except OSError as error:
        link.reraise_if_jobs(error)
        # The watcher has withdrawn the request.
        return
    # The first census's imports take seconds on a slow disk, in which the job does not grow.
    if is_census:
        link.send({"pausing": {}})
    import json

    request: Request = json.loads(text)
    for handle in HANDLERS:
        handle(request)
    _served.add(kind)
    link.log(f"served {request}")


def after_fork() -> None:
    """Resets the state in a child. If another thread was taking a census, that census never ends in the child."""
    global serving_thread
    if serving_thread not in (None, get_ident()):
        serving_thread = None
        if census := sys.modules.get(f"{PACKAGE}.census"):
            getattr(census, "restore_collector", bool)()
