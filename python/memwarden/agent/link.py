"""Messages to the supervisor.

Each goes through a socket of its own: a descriptor kept open could be closed by the job and its number reused.
"""

from __future__ import annotations

import _socket
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

folder = os.environ.get("MEMWARDEN_LINK", "")
enabled = True
rank: int | None = None
is_worker = False
forked = False
wakeable = False
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(32), *b'"\\')}


def send(kind: str, body: object) -> bool:
    """Never waits: if the supervisor is gone or behind, the message is dropped."""
    message = {"pid": os.getpid(), "rank": rank, "worker": is_worker, "wakeable": wakeable, "says": {kind: body}}
    text = _json(message)
    try:
        channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    except OSError:
        return kind == "error" and _leave_note(text)
    try:
        channel.setblocking(False)
        channel.sendto(text.encode(), f"{folder}/socket")
    except OSError:
        return kind == "error" and _leave_note(text)
    finally:
        channel.close()
    return True


def _leave_note(text: str) -> bool:
    """A symbolic link holds a short text, and can be made by a process that has run out of descriptors."""
    try:
        os.symlink(text, f"{folder}/note-{os.getpid()}")
    except OSError:
        return False
    return True


def guarded(function: Callable[..., object]) -> Callable[..., None]:
    """Wraps an entry point, so that a fault in the agent ends the agent and not the job."""

    def call(*args: Any) -> None:
        global enabled
        if not enabled:
            return
        try:
            function(*args)
        except Exception as error:
            trace = error.__traceback__
            while trace is not None and trace.tb_next is not None:
                trace = trace.tb_next
            if trace is not None and _is_signal_handler(trace.tb_frame):
                raise
            # Running out of stack or memory is the job's state, and may pass.
            if not isinstance(error, (RecursionError, MemoryError)):
                enabled = False
                send("fault", type(error).__name__)

    return call


def _is_signal_handler(frame: Any) -> bool:
    """The job's own handler may raise, as a timeout does, while the agent happens to be running."""
    import _signal

    while frame is not None:
        for number in range(1, _signal.NSIG):
            handler = _signal.getsignal(number)
            code = getattr(getattr(handler, "func", handler), "__code__", None)
            if code is frame.f_code and number != _signal.SIGURG:
                return True
        if frame.f_globals.get("__package__") == __package__:
            break
        frame = frame.f_back
    return False


def _json(value: object) -> str:
    """The `json` module would add its imports to every interpreter's start."""
    if isinstance(value, str):
        return f'"{value.encode("utf-8", "replace").decode().translate(_ESCAPES)}"'
    if isinstance(value, dict):
        return "{" + ",".join(f"{_json(key)}:{_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(_json, value)) + "]"
    return "null" if value is None else str(value).lower()
