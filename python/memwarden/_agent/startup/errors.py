"""Passing on the error that ended a process. The watcher keeps it only if it means that memory ran out."""

import os

from ..core import link

# This many frames are kept from each end of a traceback: the user's code is at one, and the allocation at the other.
MAX_FRAMES = 12
# For each error's text, so that a whole report fits in a symbolic link.
MAX_CHARACTERS = 400
# Launchers and loaders wrap an error once or twice.
MAX_CHAINED_ERRORS = 3


def report(error: BaseException) -> None:
    trace = error.__traceback__
    frames = []
    while trace is not None:
        code = trace.tb_frame.f_code
        frames.append((code.co_filename, trace.tb_lineno, code.co_name))
        trace = trace.tb_next
    if len(frames) > 2 * MAX_FRAMES:
        frames[MAX_FRAMES:-MAX_FRAMES] = []
    texts: list[str] = []
    cause: BaseException | None = error
    while cause is not None and len(texts) < MAX_CHAINED_ERRORS:
        words = " ".join(word for word in cause.args if type(word) is str)
        # A worker's error comes wrapped in its traceback, with the reason last.
        if len(words) > MAX_CHARACTERS:
            words = f"{words[: MAX_CHARACTERS // 2]} {words[-MAX_CHARACTERS // 2 :]}"
        kind = "MemoryError" if isinstance(cause, MemoryError) else type(cause).__name__
        texts.append(f"{kind}: {words}")
        cause = cause.__cause__ or cause.__context__
    frames = [(os.path.abspath(file) if file[:1] != "<" else file, line, name) for file, line, name in frames]
    link.send({"error": {"text": "\n".join(texts), "frames": frames[::-1]}})
