"""Rescue inside the job. Nothing here is imported without `--rescue`.

`serve` is the first rung: giving back what the process no longer needs.
"""

from __future__ import annotations

import os
import sys

from .. import link

HOST_POOLS = ("host", "shm", "address_space")


def serve(pool: str) -> None:
    import gc

    before = _held(pool)
    # A full collection writes to every object, which in a forked worker would copy its parent's heap.
    gc.collect(1 if link.forked else 2)
    _empty_device_caches(pool)
    _trim()
    freed = max(before - _held(pool), 0)
    link.send("rescue", {"kind": "relieved", "pool": pool, "pid": os.getpid(), "freed_bytes": freed})


def _started(kind: str) -> object:
    """A device's module, if using it would not create a context."""
    module = getattr(sys.modules.get("torch"), kind, None)
    return module if not link.forked and getattr(module, "is_initialized", bool)() else None


def _held(pool: str) -> int:
    if pool not in HOST_POOLS:
        kind, _, index = pool.partition(":")
        reserved = getattr(_started(kind), "memory_reserved", None)
        return int(reserved(int(index))) if reserved and index.isdigit() else 0
    names = {"shm": (b"RssShmem",), "address_space": (b"VmSize",)}.get(pool, (b"RssAnon", b"RssShmem", b"VmSwap"))
    with open("/proc/self/status", "rb") as status:
        return sum(int(line.split()[1]) for line in status if line.startswith(names)) << 10


def _empty_device_caches(pool: str) -> None:
    if pool not in HOST_POOLS:
        getattr(_started(pool.partition(":")[0]), "empty_cache", bool)()
    elif _started("cuda"):
        # Pinned blocks are cached on the host.
        torch = sys.modules["torch"]
        newer = getattr(getattr(torch, "accelerator", None), "empty_host_cache", None)
        (newer or getattr(torch._C, "_host_emptyCache", bool))()


def _trim() -> None:
    try:
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)
    except (ImportError, AttributeError, OSError):
        return
