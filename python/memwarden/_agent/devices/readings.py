"""The allocator's view of each device, reported at steps. Reading it starts nothing and waits for nothing."""

from __future__ import annotations

import os
from functools import wraps
from typing import TYPE_CHECKING, Any

from ..core import link
from ..progress import steps
from . import cuda_graphs
from .accelerator import Accelerator, accelerator

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..core.protocol import Allocator, DeviceFigures

# A job may set its fraction at any time, but asking can reach the driver.
REPORTS_PER_FRACTION = 32
_VISIBILITY_VARIABLES = ("ASCEND_RT_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")

_identities: dict[int, tuple[str, int]] = {}
_allowed: dict[int, int | None] = {}
_reports = 0
# Set under `--spill`.
add_spill_figures: Callable[[int, Allocator], None] | None = None


def report(at_error: bool = False) -> None:
    global _reports
    device = accelerator(started=True)
    if device is None:
        return
    current = device.current()
    devices: list[DeviceFigures] = []
    for index in device.indices():
        if (has_context := device.has_context(index)) is False:
            continue
        if (allocator := device.figures(index)) is None:
            continue
        if not (has_context or allocator["reserved"] or (at_error and index == current)):
            continue
        if index not in _identities:
            _identities[index] = _identity(device, index), device.total(index)
        uuid, total = _identities[index]
        # Some versions switch to the device that they are asked about.
        if index == current and (index not in _allowed or _reports % REPORTS_PER_FRACTION == 0):
            fraction = device.fraction(index)
            _allowed[index] = int(fraction * total) if fraction < 1 else None
        allocator["allowed"] = _allowed.get(index)
        allocator["graph_bytes"] = cuda_graphs.idle_bytes(index, allocator["reserved"], at_error)
        if add_spill_figures and device.kind == "cuda":
            add_spill_figures(index, allocator)
        devices.append({"index": index, "uuid": uuid or None, "total": total, "allocator": allocator})
    if not _reports:
        _follow_modes(device.torch)
    _reports += 1
    if devices:
        link.send({"devices": {"kind": device.kind, "current": current, "at_error": at_error, "devices": devices}})


def _follow_modes(torch: Any) -> None:
    """Records the step at which a model enters `eval()` mode.

    A model that takes steps in that mode is being trained, which the report of an error needs to know.
    """
    if not hasattr(getattr(torch, "compiler", None), "is_compiling"):
        return
    original = torch.nn.Module.train

    @wraps(original)
    def train(self: Any, mode: bool = True) -> Any:
        if not torch.compiler.is_compiling() and mode is False and vars(self).get("training"):
            steps.count.evaluating_since = steps.count.step
        return original(self, mode)

    torch.nn.Module.train = train


def _identity(device: Accelerator, index: int) -> str:
    """Identifies a device across ranks. The index can't, since ranks that each see one device all call it 0."""
    given = "".join(os.environ.get(name, "") for name in _VISIBILITY_VARIABLES).split(",")
    return device.uuid(index) or (given[index] if index < len(given) else "")
