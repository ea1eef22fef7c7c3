"""How much of a large array has been written. The kernel gives it memory only then."""

from __future__ import annotations

import os
import sys
from functools import cache
from typing import Any

from .budget import resource

# Asking takes a system call, and a smaller array is seldom a store that fills over time.
MIN_BYTES = 8 << 20
# The answer takes a byte for each page, so a huge array is asked about in pieces.
PAGES_PER_CALL = 1 << 16
# Asking takes about a millisecond for each GiB that is written, so no more than this is asked about.
MAX_BYTES = 512 << 30
PAGE = os.sysconf("SC_PAGE_SIZE")


@cache
def _mincore(ctypes: Any) -> Any:
    function = ctypes.PyDLL(None).mincore
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
    return function


def unwritten_bytes(address: int, size: int) -> int:
    """Returns 0 if the answer is unknown. Pages in swap are counted as unwritten."""
    # The census has already imported ctypes, if this Python has it.
    ctypes = sys.modules.get("ctypes")
    if ctypes is None or not MIN_BYTES <= size <= MAX_BYTES or sys.platform != "linux":
        return 0
    # Under `ulimit -v`, pages count against the limit whether they are written or not.
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return 0
    first, end, absent = -(-address // PAGE), (address + size) // PAGE, 0
    flags = ctypes.create_string_buffer(min(end - first, PAGES_PER_CALL))
    for page in range(first, end, PAGES_PER_CALL):
        count = min(end - page, PAGES_PER_CALL)
        if _mincore(ctypes)(page * PAGE, count * PAGE, flags):
            return 0
        absent += flags.raw.count(0, 0, count)
    return absent * PAGE
