"""Saves on disk. The manifest is written last, and the supervisor checks it before any resume."""

from __future__ import annotations

import json
import os
import shutil
import time
from contextlib import suppress
from typing import Any

MANIFEST = "memwarden-save.json"
FORMAT = 1
MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")


def _nearest_existing(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def is_in_memory(path: str) -> bool:
    device = os.stat(_nearest_existing(path)).st_dev
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        kinds = {line.split()[2]: line.partition(" - ")[2].partition(" ")[0] for line in mounts}
    return kinds.get(f"{os.major(device)}:{os.minor(device)}") in MEMORY_FILE_SYSTEMS


def is_usable(path: str) -> bool:
    existing = _nearest_existing(path)
    return os.path.isdir(existing) and os.access(existing, os.W_OK) and not is_in_memory(path)


def manifest(directory: str) -> dict[str, Any]:
    with suppress(OSError, ValueError), open(os.path.join(directory, MANIFEST)) as file:
        return dict(json.load(file))
    return {}


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush(directory: str) -> dict[str, int]:
    """Syncs each file, and returns their sizes. A network file system may report a full disk only at a sync."""
    sizes = {}
    for parent, _, names in os.walk(directory):
        for path in (os.path.join(parent, name) for name in names):
            _sync(path)
            sizes[os.path.relpath(path, directory)] = os.path.getsize(path)
    return sizes


def write_manifest(directory: str, step: int, identity: dict[str, object], hash_seed: int | None) -> None:
    contents = {"format": FORMAT, "step": step, "unix_time": time.time(), "job": identity, "files": flush(directory)}
    contents["hash_seed"] = hash_seed
    draft = os.path.join(directory, f"{MANIFEST}.draft")
    with open(draft, "w") as file:
        json.dump(contents, file, indent=1)
    _sync(draft)
    os.rename(draft, os.path.join(directory, MANIFEST))
    # Some file systems can't sync a directory.
    with suppress(OSError):
        _sync(directory)


def remove(directory: str) -> None:
    with suppress(OSError):
        os.unlink(os.path.join(directory, MANIFEST))
    shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):
        os.rmdir(save_root := os.path.dirname(directory))
        if (parent := os.path.dirname(save_root)).endswith(".memwarden"):
            os.rmdir(parent)
