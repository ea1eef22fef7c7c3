"""Putting the agent in place."""

import atexit
import os
import sys

# `errors` is loaded now, for a process that has run out of descriptors can import nothing.
from . import errors, imports, link, requests, steps


def start() -> None:
    if not link.folder:
        return
    if "MEMWARDEN_DESK" in os.environ:
        from .rescue import hooks

        hooks.add_to(steps.HOOKS)
    sys.meta_path.insert(0, imports.Watcher(steps.HOOKS))
    requests.listen()
    os.register_at_fork(after_in_child=steps.forget)
    atexit.register(link.guarded(_say_goodbye))
    link.send("hello", {})


def _say_goodbye() -> None:
    steps.flush()
    if (error := getattr(sys, "last_value", None)) is not None:
        errors.report(error)
        if device_errors := sys.modules.get(f"{__package__}.device_errors"):
            device_errors.ended_on(error)
