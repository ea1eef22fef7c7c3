"""Requests from the supervisor.

A request is a symbolic link named after the process, whose target is the request's words. A process looks for
one at steps and fetches. One that has neither is woken with SIGURG, which does nothing where it is not handled.
"""

from __future__ import annotations

import _signal
import os

from . import link

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_serving = False


def serve(*_: object) -> None:
    global _serving
    if _serving:
        return
    path = f"{link.folder}/request-{os.getpid()}"
    try:
        words = os.readlink(path).split()
        os.unlink(path)
    except OSError:
        return
    _serving = True
    try:
        # The first word names the module of this package whose `serve` takes the rest.
        __import__(words[0], globals(), fromlist=["serve"], level=1).serve(*words[1:])
    finally:
        _serving = False


def listen() -> None:
    """Takes SIGURG if nobody has, and gives it up as soon as the job wants it."""
    if _signal.getsignal(_signal.SIGURG) != _signal.SIG_DFL:
        return
    set_handler = _signal.signal
    set_handler(_signal.SIGURG, link.guarded(serve))
    link.wakeable = True

    def signal(number: int, handler: Any, /) -> Any:
        previous = set_handler(number, handler)
        if number != _signal.SIGURG or not link.wakeable:
            return previous
        link.wakeable = False
        link.send("hello", {})
        return _signal.SIG_DFL

    _signal.signal = signal
