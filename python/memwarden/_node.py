"""This process's membership of its node's watcher. The first of a job's processes to join starts the watcher."""

import os
import shutil
import sys
import sysconfig
from typing import ClassVar, NamedTuple

from memwarden import _native
from memwarden._agent import api as agent
from memwarden._agent.core.hooks import Purpose
from memwarden._cells import CellSources


class Settings(NamedTuple):
    # The same in every process that is to share the watcher.
    job: str
    command: list[str]
    out: str | None
    threshold: float = 0.9
    ray_threshold: float | None = None
    warns_of_devices: bool = False


def job_name() -> str:
    """The same in every rank of one job, and in no other job on this node."""
    distributed = sys.modules.get("torch.distributed")
    grouped = "RANK" in os.environ or (distributed and distributed.is_available() and distributed.is_initialized())
    shared = grouped and "MASTER_PORT" in os.environ
    name = f"{os.environ.get('MASTER_ADDR')} {os.environ['MASTER_PORT']}" if shared else os.getpid()
    # Containers may share a temporary directory, and not their process ids.
    return f"{name} {os.stat('/proc/self/ns/pid').st_ino}"


def _executable() -> str:
    """Finds the executable that was installed with this package, whose environment need not be on PATH."""
    packages = os.path.dirname(os.path.dirname(__file__))
    # These are the places for `pip install --target`; for a prefix, virtual environment or `--user`; and for `-e`.
    places = [f"{packages}/bin", f"{packages}/../../../bin", sysconfig.get_path("scripts")]
    if found := shutil.which("memwarden", path=os.pathsep.join(places)) or shutil.which("memwarden"):
        return found
    raise FileNotFoundError("the `memwarden` executable is neither beside this package nor on PATH")


class Membership:
    """One callback's or Guard's use of the watcher. Several may overlap, and the process leaves with the last one."""

    _open: ClassVar[set["Membership"]] = set()

    def __init__(self, settings: Settings, *purposes: Purpose) -> None:
        self._pid = os.getpid()
        # A fork inherits its parent's memberships, which don't apply to it.
        self._open.difference_update([other for other in self._open if other._pid != self._pid])
        self.directory: str = next((other.directory for other in self._open), "") or _native.join_watcher(
            _executable(), settings, os.environ.get("MEMWARDEN_LIMIT") or None
        )
        # A callback in a notebook needs its cells as much as `%load_ext` does.
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        self._cells: CellSources | None = next((other._cells for other in self._open), None)
        if self._cells is None and shell is not None:
            self._cells = CellSources(shell.compile, self.directory)
        self._open.add(self)
        agent.attach(self.directory, *purposes)

    def leave(self, completed: bool, error: BaseException | None = None) -> None:
        if self not in self._open or self._pid != os.getpid():
            return
        self._open.remove(self)
        if not completed:
            agent.report_end(error)
        if not self._open:
            agent.detach()
            if self._cells is not None:
                self._cells.close()
            _native.leave_watcher(self.directory, completed)
