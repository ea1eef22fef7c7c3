"""The first step of a rescue: freeing garbage and caches that the process no longer needs."""

from __future__ import annotations

import os
import sys

from ..core import link, status
from ..devices.accelerator import accelerator

HOST_POOLS = ("host", "shm", "address_space")


def serve(pool: str) -> None:
    import gc

    before = _used_bytes(pool)
    # A full collection writes to every object, which in a forked worker would copy its parent's heap.
    gc.collect(1 if link.forked else 2)
    _empty_device_caches(pool)
    _trim()
    freed = max(before - _used_bytes(pool), 0)
    link.send({"rescue": {"kind": "relieved", "pool": pool, "pid": os.getpid(), "freed_bytes": freed}})


def _started_device(kind: str) -> object:
    """A device's module, if using it would not create a context."""
    module = getattr(sys.modules.get("torch"), kind, None)
    return module if not link.forked and getattr(module, "is_initialized", bool)() else None


def _used_bytes(pool: str) -> int:
    if pool not in HOST_POOLS:
        kind, _, index = pool.partition(":")
        device = accelerator(started=True) if _started_device(kind) else None
        return device.memory(int(index))[2] if device and index.isdigit() else 0
    return status.total_bytes({"shm": (b"RssShmem",), "address_space": (b"VmSize",)}.get(pool, status.OWN))


def _empty_device_caches(pool: str) -> None:
    if pool not in HOST_POOLS:
        getattr(_started_device(pool.partition(":")[0]), "empty_cache", bool)()
    elif _started_device("cuda"):
        # Pinned blocks are cached on the host.
        torch = sys.modules["torch"]
        newer = getattr(getattr(torch, "accelerator", None), "empty_host_cache", None)
        (newer or getattr(torch._C, "_host_emptyCache", bool))()


def _trim() -> None:
    try:
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)
    except (ImportError, AttributeError, OSError) as error:
        link.reraise_if_jobs(error)
        return
