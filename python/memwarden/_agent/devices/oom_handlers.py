"""Recognising code that catches a device's out-of-memory error."""

from __future__ import annotations

import dis
import re
from functools import lru_cache
from types import CodeType, FrameType

# Libraries that provoke the error on purpose, to find a batch size.
BATCH_SIZE_FINDERS = ("/accelerate/utils/memory.py", "/tuner/batch_size_scaling.py", "/toma/", "/autobatch.py")
# Code that handles the error names its class, a function that recognises it, or its text.
_HANDLER_NAME = re.compile(r"OutOfMemory|(?i:(^|_)oom(_error)?$|out_of_memory)|should_reduce_batch_size")
_HANDLER_TEXT = re.compile(r"(cuda )?(error: )?out of memory\.?", re.IGNORECASE)


def is_batch_size_finder(file: str) -> bool:
    return any(it in file for it in BATCH_SIZE_FINDERS)


@lru_cache(maxsize=1024)
def handled_ranges(code: CodeType) -> list[range]:
    """The instructions from which the error may reach a handler that is written for it."""
    texts = (it for it in code.co_consts if type(it) is str)
    names = code.co_names + code.co_freevars
    is_finder = is_batch_size_finder(code.co_filename)
    if not (is_finder or any(map(_HANDLER_NAME.search, names)) or any(map(_HANDLER_TEXT.fullmatch, texts))):
        return []
    # Before Python 3.11 there is no table of handlers.
    entries = None if is_finder else getattr(dis.Bytecode(code), "exception_entries", None)
    return [range(len(code.co_code))] if entries is None else [range(it.start, it.end) for it in entries]


def catching_frame(frame: FrameType | None) -> FrameType | None:
    """This frame or the nearest of its callers that would handle the error if it came now."""
    while frame is not None and not any(frame.f_lasti in it for it in handled_ranges(frame.f_code)):
        frame = frame.f_back
    return frame
