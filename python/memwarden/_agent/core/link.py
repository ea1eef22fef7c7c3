"""Messages to the watcher.

Each goes through a socket of its own: a descriptor kept open could be closed by the job and its number reused.
"""

from __future__ import annotations

import _socket
import os

from .. import DIRECTORY
from .protocol import VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .protocol import Message, Payload

# Set under `memwarden run --rescue`.
RESCUE_STATE_VARIABLE = "MEMWARDEN_RESCUE_STATE"

# Where the watcher listens; empty while there is none.
directory = os.environ.get("MEMWARDEN_LINK", "")
enabled = True
rank: int | None = None
is_worker = False
forked = False
wakeable = False
# The last messages must not say that the process can't be woken, or the user would be told so.
was_wakeable_at_exit = False
is_logging = os.environ.get("MEMWARDEN_LOG", "").lower() not in ("", "0", "false", "no", "off")
# A framework sets this if its compiler takes over Python's frames. It swaps the compiler's frame callback.
swap_frame_callback: Callable[[object], object] | None = None
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(32), *b'"\\')}


def send(payload: Payload) -> bool:
    """Never waits: if the watcher is gone or behind, the message is dropped."""
    if not directory:
        return False
    message: Message = {
        "version": VERSION,
        "pid": os.getpid(),
        "rank": rank,
        "worker": is_worker,
        "wakeable": wakeable or was_wakeable_at_exit,
        "payload": payload,
    }
    text = _json(message)
    try:
        channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    except OSError as error:
        reraise_if_jobs(error)
        return "error" in payload and _send_as_symlink(text)
    try:
        channel.setblocking(False)
        channel.sendto(text.encode(), f"{directory}/socket")
    except OSError as error:
        reraise_if_jobs(error)
        return "error" in payload and _send_as_symlink(text)
    finally:
        channel.close()
    return True


def log(text: str) -> None:
    """With MEMWARDEN_LOG, explains what the agent did. `text` must hold none of the user's data."""
    if is_logging:
        send({"log": text})


def _send_as_symlink(text: str) -> bool:
    """A symbolic link holds a short text, and can be made by a process that has run out of descriptors."""
    try:
        os.symlink(text, f"{directory}/note-{os.getpid()}")
    except OSError:
        return False
    return True


def guarded(function: Callable[..., object]) -> Callable[..., None]:
    """Wraps an entry point, so that a fault in the agent ends the agent and not the job.

    It may be reached in the middle of compiled code, whose compiler must trace nothing that the agent calls.
    """

    def call(*args: Any) -> None:
        global enabled
        if not enabled:
            return
        swap = swap_frame_callback
        callback = swap and swap(None)
        try:
            function(*args)
        except Exception as error:
            reraise_if_jobs(error)
            # Running out of stack or memory is the job's state, and may pass.
            if not isinstance(error, (RecursionError, MemoryError)):
                enabled = False
                send({"fault": f"{type(error).__name__} at {_last_own_frame(error)}"})
        finally:
            if swap:
                swap(callback)

    return call


def _last_own_frame(error: BaseException) -> str:
    """Returns the last place in the agent that `error` passed, for a bug report. It names no file of the user's."""
    place, trace, here = "an unknown place", error.__traceback__, DIRECTORY + os.sep
    while trace is not None:
        if (file := trace.tb_frame.f_code.co_filename).startswith(here):
            place = f"{file.removeprefix(here)}:{trace.tb_lineno}"
        trace = trace.tb_next
    return place


def reraise_if_jobs(error: BaseException) -> None:
    """Raises `error` again if it came from one of the job's signal handlers.

    A handler may raise, as a timeout does, while the agent happens to be running. `TimeoutError` is an `OSError`, so
    any `except` that runs beside the job's work must call this.
    """
    import _signal

    handlers = [_signal.getsignal(number) for number in range(1, _signal.NSIG)]
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers]
    trace = error.__traceback__
    while trace is not None and not any(code is trace.tb_frame.f_code for code in codes):
        trace = trace.tb_next
    if trace is not None:
        raise error


def _json(value: object) -> str:
    """Encodes JSON by hand, since the `json` module would add its imports to every interpreter's start."""
    if isinstance(value, str):
        return f'"{value.encode("utf-8", "replace").decode().translate(_ESCAPES)}"'
    if isinstance(value, dict):
        return "{" + ",".join(f"{_json(key)}:{_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(_json, value)) + "]"
    return "null" if value is None else str(value).lower()
