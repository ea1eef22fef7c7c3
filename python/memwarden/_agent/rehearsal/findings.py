"""What `fit` asked of this rehearsal, and the file in which the job's processes answer."""

from __future__ import annotations

import json
import os
import time
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from ..core.protocol import Finding, Plan

POLL_S = 0.002

directory = os.environ["MEMWARDEN_REHEARSAL"]
cache = os.environ["MEMWARDEN_REHEARSAL_CACHE"]
plan: Plan = json.loads(os.environ["MEMWARDEN_REHEARSAL_PLAN"])
# Settings to rehearse in place of the job's own, by the names that `Setting` gives them.
changes: dict[str, Any] = json.loads(os.environ.get("MEMWARDEN_REHEARSAL_CHANGES", "{}"))
devices = int(os.environ.get("MEMWARDEN_STANDIN_COUNT", "0"))
has_gpu = devices > 0
# Where tracing is forbidden, the network is cut off until a rehearsal fails for want of a download.
is_offline = "MEMWARDEN_REHEARSAL_OFFLINE" in os.environ
# The job's own calls to `time.sleep` may be skipped, so the agent keeps the real function.
sleep = time.sleep
_said: set[str] = set()


def tell(finding: Finding) -> None:
    """Sends a finding to `fit` in a single write, so that the lines of several processes don't mix."""
    file = os.open(f"{directory}/findings", os.O_WRONLY | os.O_APPEND)
    try:
        os.write(file, json.dumps([os.getpid(), finding]).encode() + b"\n")
    finally:
        os.close(file)


def tell_once(finding: Finding) -> None:
    if (key := f"{os.getpid()}{finding}") not in _said:
        _said.add(key)
        tell(finding)


def ask(finding: Finding) -> Any:
    """Waits for the judge's reply, so that where a rehearsal stops does not depend on how fast it runs."""
    tell(finding)
    path = f"{directory}/reply-{os.getpid()}"
    while not os.path.islink(path):
        sleep(POLL_S)
    reply = json.loads(os.readlink(path))
    os.unlink(path)
    return reply


def stop(finding: Finding) -> NoReturn:
    """Sends a finding, and waits for `fit` to end the job. Exiting would let a shell script run its next line."""
    tell(finding)
    while True:
        sleep(60)


def tell_fault(doing: str, error: BaseException) -> None:
    """Reports an error in the rehearsal's own code. Otherwise the job might catch it, and wrongly seem to fit."""
    tell_once({"fault": f"{doing} ({error!r:.200})"})


class own_work:
    """Reports an error in its `with` block as the rehearsal's fault, unless the job ran out of memory or stack."""

    def __init__(self, doing: str) -> None:
        self.doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        is_jobs = isinstance(error, RecursionError) or type(error).__name__.endswith("MemoryError")
        if isinstance(error, Exception) and not is_jobs:
            tell_fault(self.doing, error)
