"""What every trainer's callback does at a step: warn, and keep track of peaks."""

import contextlib
import copy
import os
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any

from memwarden import _arguments, _native, _watch
from memwarden._agent.devices.accelerator import accelerator
from memwarden._process import global_rank, print_lines
from memwarden._readings import GB, device_usage

# The interval between recorded peaks, as a share of the time run so far. A long job's recording then stays small.
RECORD_INTERVAL_SHARE = 0.01
# More often than this, recording would show in the time of a quick step.
MIN_RECORD_INTERVAL_S = 0.1
# Logged peaks are in GB, and this many decimals resolve 0.1 MB.
LOGGED_DECIMALS = 4


class Monitor:
    """Holds only settings until training starts, so that trainers can copy and pickle it."""

    def __init__(
        self,
        ram_threshold: float = 0.90,
        vram_threshold: float = 0.90,
        check_every_steps: int = 10,
        repeat_warning_steps: int = 200,
        *,
        forecast: bool = True,
        out: str | os.PathLike[str] | None = None,
        log_peaks: bool = True,
        reset_peaks: bool = False,
    ) -> None:
        self.ram_threshold = _arguments.threshold("ram_threshold", ram_threshold)
        self.vram_threshold = _arguments.threshold("vram_threshold", vram_threshold)
        self.check_every_steps = _arguments.steps("check_every_steps", check_every_steps, minimum=1)
        self.repeat_warning_steps = _arguments.steps("repeat_warning_steps", repeat_warning_steps, minimum=1)
        self.forecast = _arguments.flag("forecast", forecast)
        self.out = None if out is None else _arguments.directory("out", out)
        self.log_peaks = _arguments.flag("log_peaks", log_peaks)
        self.reset_peaks = _arguments.flag("reset_peaks", reset_peaks)
        self._run: Run | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_run": None}

    def _start_run(self, total_steps: int | None, *, logs: bool, counts: bool = False) -> "Run":
        self._stop_run(completed=False)
        self._run = Run(self)
        print_lines(self._run.warnings.banner())
        self._run.start(total_steps, logs=logs, counts=counts)
        return self._run

    def _join_run(self) -> "Run":
        """For a trainer that reports steps without saying that it began."""
        self._run = Run(self)
        return self._run

    def _stop_run(self, *, completed: bool = True, error: BaseException | None = None) -> None:
        if self._run is not None:
            self._run.close(completed, error)
            self._run = None


class Run:
    """One stretch of training. A fault of its own is printed once, and never reaches the trainer."""

    def __init__(self, settings: Monitor) -> None:
        self.warnings = _native.StepWarnings(
            settings.ram_threshold, settings.vram_threshold, settings.check_every_steps, settings.repeat_warning_steps
        )
        self.phase: str | None = None
        # A copy, so that dropping the callback ends the run without waiting for the collector.
        self._settings = copy.copy(settings)
        self._meter: _native.PeakMeter | None = None
        self._connection: _watch.Connection | None = None
        self._advance: Callable[[int], None] | None = None
        # For the trainer's log, by key; for the recording, by phase and pool, with the step.
        self._unlogged: dict[str, float] = {}
        self._unrecorded: dict[tuple[str, str], tuple[int, int]] = {}
        self._high_water: dict[str, int] = {}
        self._step, self._began = 0, monotonic()
        self._records, self._record_at = False, 0.0
        self._warned: set[str] = set()

    def start(self, total_steps: int | None, *, logs: bool, counts: bool) -> None:
        settings = self._settings
        if _watch.is_disabled():
            return
        try:
            wanted = settings.forecast or settings.out is not None
            self._connection = _watch.connect(
                total_steps, settings.ram_threshold, settings.out, start=wanted, counts=counts
            )
        except Exception as error:
            self._warn_once("there will be no forecast", error)
        self._advance = self._connection.advance if self._connection else None
        self._records = self._connection is not None and self._connection.recorded and global_rank() == 0
        if self._records or (logs and settings.log_peaks):
            self._meter = _native.PeakMeter()

    def close(self, completed: bool, error: BaseException | None) -> None:
        if self._records:
            self._record()
        else:
            self._collect_peaks()
        if self._connection is not None:
            self._connection.close(completed, error)
        self._meter = self._connection = self._advance = None

    def step(self, step: int) -> None:
        self._step = step
        if self.warnings.due(step):
            self._check(step)
        if self._advance is not None:
            self._advance(step)
        if self._records and monotonic() >= self._record_at:
            self._record()

    def _check(self, step: int) -> None:
        devices = []
        try:
            kind, usage = device_usage()
            devices = [(f"{kind}:{index}", used, total) for index, used, total in usage]
        except Exception as error:
            self._warn_once("cannot read device memory", error)
        if lines := self.warnings.check(step, devices):
            print_lines(*lines)

    def enter(self, phase: str | None) -> None:
        """From now on peaks belong to `phase`; None is training itself."""
        if phase != self.phase:
            self._collect_peaks()
            self.phase = phase

    def take_peaks(self, *, until_now: bool = True) -> dict[str, float]:
        """The highest figures since the last call, in GB. Without `until_now`, the current phase is left out."""
        if until_now:
            self._collect_peaks()
        peaks, self._unlogged = self._unlogged, {}
        return peaks if self._settings.log_peaks else {}

    def _record(self) -> None:
        self._collect_peaks()
        now = monotonic()
        self._record_at = now + max((now - self._began) * RECORD_INTERVAL_SHARE, MIN_RECORD_INTERVAL_S)
        peaks, self._unrecorded = self._unrecorded, {}
        if peaks and self._connection is not None:
            fields = "phase", "pool", "peak_bytes", "step"
            self._connection.agent.send_peaks([dict(zip(fields, key + at, strict=True)) for key, at in peaks.items()])

    def _collect_peaks(self) -> None:
        if self._meter is None:
            return
        if (host := self._meter.take()) is not None:
            self._add_peak("host", "peak", host, exact=True)
        try:
            if (device := accelerator(started=True)) is None:
                return
            resets = self._settings.reset_peaks
            for index in device.indices():
                if device.has_context(index) is False:
                    continue
                pool, (allocated, peak, _, ever_reserved) = f"{device.kind}:{index}", device.memory(index)
                if not ever_reserved:
                    continue
                self._add_peak(pool, "allocated", allocated, exact=False)
                # If PyTorch's counter is never reset, it gives this period's peak only if it changed during the period.
                moved, self._high_water[pool] = peak != self._high_water.get(pool), peak
                self._add_peak(pool, "peak" if resets else "high_water", peak, exact=resets or moved)
                if resets:
                    device.reset_peaks(index)
        except Exception as error:
            self._warn_once("cannot read device memory", error)

    def _add_peak(self, pool: str, figure: str, size: int, *, exact: bool) -> None:
        prefix = f"{self.phase}_" if self.phase and figure != "high_water" else ""
        key = f"memory/{prefix}{pool.replace(':', '')}_{figure}_gb"
        self._unlogged[key] = max(self._unlogged.get(key, 0.0), round(size / GB, LOGGED_DECIMALS))
        if exact and self._records:
            place = self.phase or "train", pool
            self._unrecorded[place] = max(self._unrecorded.get(place, (0, 0)), (size, self._step))

    def _warn_once(self, problem: str, error: Exception) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            with contextlib.suppress(OSError, ValueError):
                print(f"memwarden: warning: {problem}: {type(error).__name__}: {error}", file=sys.stderr)
