"""PyTorch's device allocators, read without importing PyTorch, starting a device or opening a context."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from ..core.protocol import Allocator

_KINDS = ("npu", "cuda", "xpu", "mps")
_STAT_KEYS = {
    "allocated": "allocated_bytes.all.current",
    "peak": "allocated_bytes.all.peak",
    "reserved": "reserved_bytes.all.current",
    "peak_reserved": "reserved_bytes.all.peak",
    "split_bytes": "inactive_split_bytes.all.current",
    "split_blocks": "inactive_split.large_pool.current",
    "live_blocks": "allocation.large_pool.current",
    "retries": "num_alloc_retries",
    "refusals": "num_ooms",
}


class Accelerator:
    """One kind of device. ROCm goes by `cuda`."""

    def __init__(self, torch: Any, kind: str) -> None:
        self.torch, self.kind, self.module = torch, kind, getattr(torch, kind)
        self._highest = (0, 0)

    def started(self) -> bool:
        """Whether the job itself has started it. Until then, most questions would start it."""
        return self.kind == "mps" or bool(self.module.is_initialized())

    def current(self) -> int:
        return int(self.module.current_device()) if self.kind != "mps" and self.started() else 0

    def indices(self) -> range:
        return range(self.module.device_count() if self.started() else 0)

    def _call(self, name: str, *arguments: int) -> Any:
        """Calls PyTorch's device-neutral API.

        That raises for a backend it doesn't cover, whose own function is used.
        """
        neutral = getattr(self.torch, "accelerator", None)
        try:
            if neutral is not None and neutral.current_accelerator().type == self.kind:
                return getattr(neutral, name)(*arguments)
        except (AttributeError, RuntimeError):
            pass
        own = getattr(self.module, name, None)
        try:
            return own and own(*arguments)
        except RuntimeError as error:
            # A pluggable allocator, such as RMM's, keeps no figures for PyTorch.
            if "PluggableAllocator" not in str(error):
                raise
            return None

    def memory(self, index: int) -> tuple[int, int, int, int]:
        """Bytes allocated, their peak, bytes reserved, and their peak."""
        stats = self._call("memory_stats", index) if self.started() else {}
        if self.kind == "mps" and not stats:
            # Older MPS keeps no peaks, so these are the highest figures that were read.
            allocated, reserved = self.module.current_allocated_memory(), self.module.driver_allocated_memory()
            self._highest = max(self._highest[0], allocated), max(self._highest[1], reserved)
            return allocated, self._highest[0], reserved, self._highest[1]
        figure = (stats or {}).get
        return (
            figure("allocated_bytes.all.current", 0),
            figure("allocated_bytes.all.peak", 0),
            figure("reserved_bytes.all.current", 0),
            figure("reserved_bytes.all.peak", 0),
        )

    def figures(self, index: int) -> Allocator | None:
        """The allocator's statistics, under the watcher's names for them. A pluggable one has none."""
        if (stats := self._call("memory_stats", index)) is None:
            return None
        return cast("Allocator", {name: stats.get(key, 0) for name, key in _STAT_KEYS.items()})

    def has_context(self, index: int) -> bool | None:
        """None where there is no way to ask."""
        ask = getattr(self.torch._C, f"_{self.kind}_hasPrimaryContext", None)
        return None if ask is None else bool(ask(index))

    def fraction(self, index: int) -> float:
        with contextlib.suppress(AttributeError, RuntimeError):
            return float(self.module.get_per_process_memory_fraction(index))
        return 1.0

    def total(self, index: int) -> int:
        if self.kind == "mps":
            return int(self.module.recommended_max_memory())
        return int(self.module.get_device_properties(index).total_memory)

    def uuid(self, index: int) -> str:
        uuid = "" if self.kind == "mps" else str(getattr(self.module.get_device_properties(index), "uuid", ""))
        if uuid or self.kind != "cuda":
            return uuid
        from . import device_uuid

        return device_uuid.of_device(self.torch, index)

    def reset_peaks(self, index: int) -> None:
        self._highest = (0, 0)
        if self.started():
            self._call("reset_peak_memory_stats", index)

    def empty_cache(self) -> None:
        if self.started():
            self._call("empty_cache")

    def empty_pinned_cache(self) -> None:
        """PyTorch has had three names for this function."""
        places = (getattr(self.torch, "accelerator", None), "empty_host_cache"), (self.module, "host_empty_cache")
        for owner, name in (*places, (self.torch._C, "_host_emptyCache")):
            with contextlib.suppress(AttributeError, RuntimeError):
                getattr(owner, name)()
                return


_by_kind: dict[str, Accelerator] = {}


def _has_devices(module: Any) -> bool:
    """Counts devices without starting CUDA, which would leave it unusable in later forks.

    PyTorch counts through NVML, except under MIG.
    """
    is_partition = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip().startswith("MIG-")
    if is_partition and hasattr(module, "_raw_device_count_nvml"):
        return bool(module._is_compiled() and module._raw_device_count_nvml() > 0)
    return bool(module.device_count() > 0)


def accelerator(*, started: bool = False) -> Accelerator | None:
    """The job's accelerator. With `started`, only one that is in use, which is much cheaper to find out."""
    torch = sys.modules.get("torch")
    # Plain attribute access would make PyTorch import a missing backend.
    backends = getattr(torch, "__dict__", {})
    for kind in _KINDS:
        module = backends.get(kind)
        if module is None:
            continue
        if kind == "mps":
            present = sys.platform == "darwin" and backends["backends"].mps.is_available()
        else:
            present = module.is_initialized() or (not started and _has_devices(module))
        if present:
            if kind not in _by_kind or _by_kind[kind].module is not module:
                _by_kind[kind] = Accelerator(torch, kind)
            return _by_kind[kind]
    return None
