"""Statistics that the allocators report about themselves."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from ..core import link, status

if TYPE_CHECKING:
    from ..core.protocol import Census

MALLINFO_FIELDS = (
    "arena",
    "ordblks",
    "smblks",
    "hblks",
    "hblkhd",
    "usmblks",
    "fsmblks",
    "uordblks",
    "fordblks",
    "keep",
)


def used(pool: str) -> int:
    if pool != "host":
        kind, _, index = pool.partition(":")
        return int(getattr(sys.modules["torch"], kind).memory_allocated(int(index)))
    return status.total_bytes()


def caches() -> Census:
    profiling = getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", None) is True
    return {"malloc_free": _malloc_free(), "pinned": _pinned(), "arrow": _arrow(), "profiling": profiling}


def _arrow() -> int | None:
    ask = getattr(sys.modules.get("pyarrow.lib"), "total_allocated_bytes", None)
    return None if ask is None else int(ask())


def _malloc_free() -> int | None:
    try:
        import ctypes

        libc = ctypes.CDLL(None)
        # Before glibc 2.33 the counts are 32 bits wide; they wrap at 4 GiB.
        wide = hasattr(libc, "mallinfo2")
        ask = libc.mallinfo2 if wide else libc.mallinfo
    except (ImportError, AttributeError, OSError) as error:
        link.reraise_if_jobs(error)
        return None
    fields = [(field, ctypes.c_size_t if wide else ctypes.c_uint) for field in MALLINFO_FIELDS]
    ask.restype = type("Mallinfo", (ctypes.Structure,), {"_fields_": fields})
    return int(ask().fordblks)


def _pinned() -> int | None:
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not hasattr(cuda, "host_memory_stats") or not cuda.is_initialized():
        return None
    stats = cuda.host_memory_stats()
    return int(stats.get("reserved_bytes.current", stats.get("allocated_bytes.current", 0)))
