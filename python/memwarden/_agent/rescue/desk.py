"""The folder through which trainers and their supervisor agree on a save; `desk.rs` is its other side."""

from __future__ import annotations

import _signal
import os
import sys
import time
from contextlib import suppress

from .. import link

folder = os.environ.get("MEMWARDEN_DESK", "")


def put(name: str, text: str = "1") -> bool:
    """False if the note is there already, or the supervisor is gone."""
    try:
        os.symlink(text, f"{folder}/{name}")
    except OSError:
        return False
    return True


def read(name: str) -> str | None:
    try:
        return os.readlink(f"{folder}/{name}")
    except OSError:
        return None


def has(name: str) -> bool:
    return os.access(f"{folder}/{name}", os.F_OK, follow_symlinks=False)


def clear(name: str) -> None:
    with suppress(OSError):
        os.unlink(f"{folder}/{name}")


def wait_for(name: str, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not has(name) and time.monotonic() < deadline:
        time.sleep(0.005)
    return has(name)


def ring(supervisor: int) -> None:
    """SIGCHLD wakes the supervisor, and would do nothing to any other process with that number."""
    with suppress(OSError):
        os.kill(supervisor, _signal.SIGCHLD)


def say(kind: str, body: object) -> None:
    """Unlike a step count, this is worth a short wait if the supervisor is behind."""
    for _ in range(20):
        if link.send(kind, body):
            return
        time.sleep(0.01)


def note(text: str) -> None:
    say("note", text)
    # A watcher inside the job records notes, but does not print them.
    if "MEMWARDEN_DESK" not in os.environ:
        print(f"memwarden: note: {text}", file=sys.stderr)


def tell(kind: str, **fields: object) -> None:
    """Records one of rescue's facts, once however many ranks this node has."""
    if put(f"told-{kind}-{fields.get('reason') is None}"):
        say("rescue", {"kind": kind, **fields})
