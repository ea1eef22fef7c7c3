"""Which job a save belongs to."""

from __future__ import annotations

import hashlib
import os
import sys
from contextlib import suppress
from typing import Any

from .seeds import TASK_VARIABLES

# 64 bits tell one job from another. Manifests store the digests.
DIGEST_CHARACTERS = 16


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_CHARACTERS]


def of_this_job(trainer: str, ranks: int, name: str | None) -> dict[str, Any]:
    """`name` replaces the command line where that says nothing about the job, as in a Ray worker."""
    if name is not None:
        return {"trainer": trainer, "ranks": ranks, "arguments": name}
    # A launcher's own arguments, such as addresses, change when a job is requeued; the script's don't.
    arguments = _digest(repr([os.path.basename(sys.argv[0]), *sys.argv[1:]]).encode())
    script = [_digest(os.fsencode(os.path.abspath(sys.argv[0])))]
    # Read only a regular file, since reading would empty a pipe.
    if os.path.isfile(sys.argv[0]):
        with suppress(OSError), open(sys.argv[0], "rb") as file:
            script.append(_digest(file.read()))
    task = [os.environ.get(variable) for variable in TASK_VARIABLES if variable in os.environ]
    return {"trainer": trainer, "ranks": ranks, "arguments": arguments, "script": script, "task": task}


def difference(saved: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """Why a save is another job's. Older manifests have no script or task."""
    if any(saved.get(key) != ours[key] for key in ("trainer", "ranks", "arguments")):
        return "it was made with other arguments, or another number of ranks"
    # A script that was only edited, or only moved, is the same script.
    if "script" in saved and not set(saved["script"]) & set(ours.get("script", ())):
        return "it was made by another script of the same name"
    if saved.get("task", ours.get("task")) != ours.get("task"):
        return "it was made by another task of the array"
    return None
