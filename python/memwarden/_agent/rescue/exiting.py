"""Ending the process after a save."""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from ..core import link
from ..core.listing import tracked_objects
from . import report

# EX_TEMPFAIL: the job is saved, and should be started again.
SAVED_STATUS = 75
# The supervisor waits a minute for the exit, and the exit handlers need their share of it.
THREADS_TIMEOUT_S = 40.0
# A thread that has been waiting this long has nothing to finish. It waits for work, or for a flag from the script.
IDLE_S = 1.0
POLL_S = 0.02
# These write their last block and their trailer only when closed.
COMPRESSED_FILES = {"gzip": "GzipFile", "bz2": "BZ2File", "lzma": "LZMAFile", "zipfile": "ZipFile"}


def exit_after_save(*, exit_handlers: bool) -> NoReturn:
    """Exits without an exception, which would run the script's `except` and `finally` blocks.

    Those may publish a half-trained model, or carry on. So this does only what the interpreter does at exit: it waits
    for threads, runs exit handlers and flushes open files.
    """
    try:
        # A fork's exit handlers and file buffers belong to its parent.
        if not link.forked:
            if exit_handlers:
                _wait_for_threads()
                atexit._run_exitfuncs()
            _flush_files()
    finally:
        os._exit(SAVED_STATUS)


def _is_waiting(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    modules = ("threading", "queue", "selectors", "concurrent.futures.thread")
    return frame is None or frame.f_globals.get("__name__") in modules


def _wait_for_threads() -> None:
    """Lets background work, such as a checkpoint being written, come to its end."""
    began = last_busy = time.monotonic()
    while threads := [it for it in threading.enumerate() if not it.daemon and it is not threading.current_thread()]:
        now, busy = time.monotonic(), [it.name for it in threads if not _is_waiting(it)]
        last_busy = now if busy else last_busy
        if busy and now - began > THREADS_TIMEOUT_S:
            return report.note(f"the thread {busy[0]} was still busy {THREADS_TIMEOUT_S:.0f} s after the save")
        if now - last_busy > IDLE_S:
            return
        time.sleep(POLL_S)


def _flush_files() -> None:
    gc.unfreeze()
    compressed = [getattr(sys.modules.get(module), name, None) for module, name in COMPRESSED_FILES.items()]
    buffered = [io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom]
    kinds = set(map(id, compressed + buffered))
    files = [thing for thing in tracked_objects() if id(type(thing)) in kinds]
    # Flush twice, since text may go into a compressed file, which writes into a buffered file.
    for classes, method in ((buffered, "flush"), (compressed, "close"), (buffered, "flush")):
        for file in files:
            if type(file) in classes:
                with suppress(OSError, ValueError):
                    getattr(file, method)()
