"""Timing copies between the host and an accelerator."""

import contextlib
import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

from memwarden import _native
from memwarden._agent.devices.accelerator import Accelerator, accelerator
from memwarden._readings import GB, gpus

# Large enough to reach a link's full rate, and small enough to take beside a job.
_PROFILE_BYTES = 16 << 20


class Copies:
    """Buffers on both sides of one device's link, made at the first size asked for, which is the largest."""

    def __init__(self, device: Accelerator, index: int) -> None:
        self.kind, self.index, self.uuid = device.kind, index, device.uuid(index)
        # Apple's devices share the host's memory, and have neither pinning nor streams.
        self.pins = device.kind != "mps"
        self._device, self._module = device, device.module
        self._streams = [device.module.Stream(index) for _ in range(2 * self.pins)]
        self._buffers: dict[tuple[str, int], Any] = {}

    def free(self) -> int:
        if hasattr(self._module, "mem_get_info"):
            with contextlib.suppress(RuntimeError):
                return int(self._module.mem_get_info(self.index)[0])
        return max(0, self._device.total(self.index) - self._device.memory(self.index)[2])

    def _buffer(self, place: str, lane: int, size: int) -> Any:
        if (place, lane) not in self._buffers:
            torch = self._device.torch
            if place == "device":
                made = torch.empty(size, dtype=torch.uint8, device=f"{self.kind}:{self.index}")
            else:
                # Fill the buffer, so that no timed copy includes a page fault.
                made = torch.ones(size, dtype=torch.uint8, device="cpu", pin_memory=place == "pinned")
            self._buffers[place, lane] = made
        return self._buffers[place, lane][:size]

    def time(self, direction: str, pinned: bool, size: int, runs: int) -> list[float]:
        if not self.pins:
            return [self._time_on_host(*self._ends(direction, pinned, 0, size)) for _ in range(runs)]
        main, other = self._streams
        marks = [self._module.Event(enable_timing=True) for _ in range(runs + 1)]
        # Allocating on a stream of our own keeps us off blocks that the job's queued kernels may still use.
        with self._module.stream(main):
            target, source = self._ends(direction, pinned, 0, size)
            back = self._ends("device_to_host", pinned, 1, size) if direction == "both" else None
            marks[0].record(main)
            for before, after in itertools.pairwise(marks):
                if back:
                    other.wait_event(before)
                    with self._module.stream(other):
                        back[0].copy_(back[1], non_blocking=True)
                target.copy_(source, non_blocking=True)
                if back:
                    main.wait_stream(other)
                after.record(main)
        main.synchronize()
        return [before.elapsed_time(after) / 1000 for before, after in itertools.pairwise(marks)]

    def _ends(self, direction: str, pinned: bool, lane: int, size: int) -> tuple[Any, Any]:
        """A copy's target and source."""
        host, device = self._buffer("pinned" if pinned else "pageable", lane, size), self._buffer("device", lane, size)
        return (host, device) if direction == "device_to_host" else (device, host)

    def _time_on_host(self, target: Any, source: Any) -> float:
        self._module.synchronize()
        began = time.perf_counter()
        target.copy_(source)
        self._module.synchronize()
        return time.perf_counter() - began

    def release(self) -> None:
        for stream in self._streams:
            stream.synchronize()
        self._buffers.clear()
        self._device.empty_cache()
        self._device.empty_pinned_cache()


def _accelerator() -> Accelerator | None:
    with contextlib.suppress(ImportError):
        import torch  # noqa: F401
    return accelerator()


@contextlib.contextmanager
def _copies(device: Accelerator, index: int) -> Iterator[Copies]:
    # Pinning memory opens a context on the current device, so make that the one being measured.
    with contextlib.nullcontext() if device.kind == "mps" else device.module.device(index):
        copies = Copies(device, index)
        try:
            device.module.synchronize()
            yield copies
        finally:
            copies.release()


def profile_transfer_bandwidth() -> tuple[float, float]:
    """`(device_to_host, host_to_device)` in GiB/s, for 16 MiB pinned copies on the current accelerator.

    Each is at least 1.0, because offload planners divide by it.
    """
    if (device := _accelerator()) is None:
        raise RuntimeError("Cannot profile transfer bandwidth: no accelerator available")
    if (host := _native.get_ram_usage()) and host["total"] - host["used"] < 2 * _PROFILE_BYTES:
        raise RuntimeError("Cannot profile transfer bandwidth: under 32 MiB of host memory is free")
    with _copies(device, device.current()) as copies:
        down, up = (_native.copy_rate(copies, way, _PROFILE_BYTES) for way in ("device_to_host", "host_to_device"))
    return max(1.0, (down or 0) / GB), max(1.0, (up or 0) / GB)


def measure_bandwidth(device: int | None = None, *, largest: int | str = "256M") -> _native.Bandwidth:
    """Times copies each way, pinned and pageable, at sizes up to `largest`, and fits a latency and a rate.

    `device` is a device's number, by default the current one's. With no accelerator it times copies within the host.
    """
    if device is not None and type(device) is not int:
        raise TypeError(f"device must be a device's number, got {type(device).__name__} {device!r}")
    found = _accelerator()
    count = found.module.device_count() if found else 0
    if device is not None and device not in range(count):
        raise ValueError(f"there is no device {device}: PyTorch counts {count}")
    if found is None:
        return _native.sweep_host(largest)
    with _copies(found, found.current() if device is None else device) as copies:
        return _native.sweep_device(copies, largest, gpus())


def answer(device: int, largest: int) -> None:
    """Measures for `memwarden bandwidth`, which reads the last line."""
    import torch

    try:
        absent = f"absent {torch.__version__}"
        line = json.dumps(measure_bandwidth(device, largest=largest).as_dict()) if accelerator() else absent
    except (RuntimeError, ValueError) as error:
        line = f"failed {' '.join(str(error).split())}"
    print(f"\n{line}")
