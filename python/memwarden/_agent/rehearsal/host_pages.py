"""Host memory that a real run would hold and a rehearsal does not. `fit` adds it to what it measures."""

from __future__ import annotations

import ctypes
import mmap
import threading
import weakref
from typing import Any

from . import findings, native

# A smaller change in the total is not worth a message.
REPORTED_SHARE, REPORTED_BYTES = 0.02, 4 << 20

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)


class Total:
    unfilled = 0
    reported = 0


def count(change: int) -> None:
    Total.unfilled += change
    if abs(Total.unfilled - Total.reported) > max(REPORTED_SHARE * abs(Total.reported), REPORTED_BYTES):
        Total.reported = Total.unfilled
        findings.tell({"unfilled": Total.unfilled})


def count_while_alive(owner: object, size: int) -> None:
    count(size)
    weakref.finalize(owner, count, -size).atexit = False


class Pages:
    """Which pages of an allocation are counted without being held, so that none is counted twice."""

    def __init__(self, start: int, size: int) -> None:
        self.start, self.end = start, start + size
        self._counted = 0

    def _bits(self, start: int, size: int) -> int:
        first, last = -(-start // mmap.PAGESIZE), (start + size) // mmap.PAGESIZE
        return ((1 << max(last - first, 0)) - 1) << (first - self.start // mmap.PAGESIZE)

    def _set(self, counted: int) -> None:
        change, self._counted = counted.bit_count() - self._counted.bit_count(), counted
        count(change * mmap.PAGESIZE)

    def add(self, start: int, size: int) -> None:
        self._set(self._counted | self._bits(start, size))

    def remove(self, start: int, size: int) -> None:
        self._set(self._counted & ~self._bits(start, size))

    def clear(self) -> None:
        self._set(0)


_pinned: dict[int, Pages] = {}
_following = threading.Lock()


def follow_pinned() -> None:
    """A real driver makes a pinned block resident at once, and PyTorch keeps it after its tensor has gone."""
    if not _following.acquire(blocking=False):
        return
    try:
        for start, size in native.pinned_changes():
            if size:
                _pinned[start] = Pages(start, size)
                _pinned[start].add(start, size)
            elif start in _pinned:
                _pinned.pop(start).clear()
    finally:
        _following.release()


def is_pinned(storage: Any) -> bool:
    follow_pinned()
    return storage.data_ptr() in _pinned


def _pages_of(storage: Any) -> Pages:
    follow_pinned()
    start = storage.data_ptr()
    if (pages := _pinned.get(start) or vars(storage).get("_memwarden_pages")) is None or pages.start != start:
        pages = storage._memwarden_pages = Pages(start, storage.nbytes())
        weakref.finalize(storage, pages.clear).atexit = False
    return pages


def discard(storage: Any, start: int, size: int) -> None:
    """Releases these bytes' pages. They then read as zeros, and still count in the job's need."""
    head = min(-start % mmap.PAGESIZE, size)
    tail = (size - head) % mmap.PAGESIZE
    ctypes.memset(start, 0, head)
    ctypes.memset(start + size - tail, 0, tail)
    _libc.madvise(start + head, size - head - tail, mmap.MADV_DONTNEED)
    _pages_of(storage).add(start, size)


def overwrite(storage: Any, start: int, size: int) -> None:
    """Like `discard`, but a range that is all resident stays so, since the last reading of memory has counted it."""
    first = start - start % mmap.PAGESIZE
    states = ctypes.create_string_buffer(-(-(start + size - first) // mmap.PAGESIZE))
    if _libc.mincore(first, start + size - first, states) != 0 or 0 in states.raw:
        return discard(storage, start, size)
    ctypes.memset(start, 0, size)
    return expect_write(storage, start, size)


def expect_write(storage: Any, start: int, size: int) -> None:
    """Stops counting these bytes here, since a write is about to make them take real memory."""
    if is_pinned(storage) or "_memwarden_pages" in vars(storage):
        _pages_of(storage).remove(start, size)
