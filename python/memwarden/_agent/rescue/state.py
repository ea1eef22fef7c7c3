"""The rescue state: a directory through which trainers and their supervisor agree on a save.

`state.rs` is the supervisor's side. Entries are symbolic links, which appear atomically and can't be lost as a message
can.
"""

from __future__ import annotations

import _signal
import json
import os
import time
from contextlib import suppress
from typing import Any

from ..core import link

# From the supervisor: what to resume from, and where to save. The only entry that is a file.
PLAN = "plan"
# From the supervisor: save, because memory is short or because SIGTERM came.
SAVE, TERMINATE = "save", "terminate"
# From the supervisor: the launchers above the trainers are stopped, so the trainers may exit.
MAY_EXIT = "may-exit"
# From trainers: the save that was resumed, that training finished, and the save that they will now exit on.
RESUMED, COMPLETED, EXITING = "resumed", "completed", "exiting"
# From trainers: the job has its own plan for SIGTERM.
HANDLES_SIGTERM = "handles-sigterm"

# Poll often, since a trainer that waits for an entry is holding memory or delaying a shutdown.
POLL_S = 0.005

directory = os.environ.get(link.RESCUE_STATE_VARIABLE, "")


def create(save_root: str, earlier_saves: list[str], arguments: str) -> None:
    """Writes the plan into the watcher's directory, when there is no supervisor. Signals are left to the job."""
    global directory
    directory = f"{link.directory}/rescue"
    plan = {"supervisor": None, "home": save_root, "last_resort": None, "resume": None, "earlier": earlier_saves}
    # Each of the node's workers writes it, while another may be reading.
    with open(draft := f"{directory}/{PLAN}-{os.getpid()}", "w") as file:
        json.dump({**plan, "arguments": arguments}, file)
    os.rename(draft, f"{directory}/{PLAN}")
    put(HANDLES_SIGTERM)


def read_plan() -> dict[str, Any] | None:
    try:
        with open(f"{directory}/{PLAN}") as file:
            return dict(json.load(file))
    except OSError:
        return None


def saver(pid: int | None) -> str:
    """The entry that shows that a process can save now."""
    return f"saver-{pid}"


def put(name: str, text: str = "1") -> bool:
    """False if the entry is there already, or the supervisor is gone."""
    try:
        os.symlink(text, f"{directory}/{name}")
    except OSError:
        return False
    return True


def read(name: str) -> str | None:
    try:
        return os.readlink(f"{directory}/{name}")
    except OSError:
        return None


def has(name: str) -> bool:
    return os.access(f"{directory}/{name}", os.F_OK, follow_symlinks=False)


def clear(name: str) -> None:
    with suppress(OSError):
        os.unlink(f"{directory}/{name}")


def wait_for(name: str, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not has(name) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    return has(name)


def wake(supervisor: int) -> None:
    """SIGCHLD wakes the supervisor, and would do nothing to any other process with that number."""
    with suppress(OSError):
        os.kill(supervisor, _signal.SIGCHLD)
