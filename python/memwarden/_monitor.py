"""What every trainer's callback does at a step: warn, and keep track of peaks."""

import contextlib
import sys
from typing import Any

from memwarden import _arguments, _native
from memwarden._accelerator import accelerator
from memwarden._process import say
from memwarden._readings import GB, device_usage


class Monitor:
    """Holds only settings until training starts, so that trainers can copy and pickle it."""

    def __init__(
        self,
        ram_threshold: float = 0.90,
        vram_threshold: float = 0.90,
        check_every_steps: int = 10,
        repeat_warning_steps: int = 200,
        *,
        log_peaks: bool = True,
        reset_peaks: bool = False,
    ) -> None:
        self.ram_threshold = _arguments.threshold("ram_threshold", ram_threshold)
        self.vram_threshold = _arguments.threshold("vram_threshold", vram_threshold)
        self.check_every_steps = _arguments.steps("check_every_steps", check_every_steps, least=1)
        self.repeat_warning_steps = _arguments.steps("repeat_warning_steps", repeat_warning_steps, least=1)
        self.log_peaks = _arguments.flag("log_peaks", log_peaks)
        self.reset_peaks = _arguments.flag("reset_peaks", reset_peaks)
        self._run: Run | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_run": None}

    def _start_run(self, total_steps: int | None, *, logs: bool) -> "Run":
        self._stop_run()
        self._run = Run(self, measures=logs and self.log_peaks)
        say(self._run.warnings.banner())
        return self._run

    def _join_run(self) -> "Run":
        """For a trainer that reports steps without saying that it began."""
        self._run = Run(self, measures=False)
        return self._run

    def _stop_run(self) -> None:
        if self._run is not None:
            self._run.close()
            self._run = None


class Run:
    """One stretch of training. A fault of its own is said once, and never reaches the trainer."""

    def __init__(self, settings: Monitor, *, measures: bool) -> None:
        self.warnings = _native.StepWarnings(
            settings.ram_threshold, settings.vram_threshold, settings.check_every_steps, settings.repeat_warning_steps
        )
        self.phase = ""
        self._resets = settings.reset_peaks
        self._meter = _native.PeakMeter() if measures else None
        self._peaks: dict[str, float] = {}
        self._complained = False

    def close(self) -> None:
        self.enter("")
        self._fold()
        self._meter = None

    def step(self, step: int) -> None:
        if self.warnings.due(step):
            self._check(step)

    def _check(self, step: int) -> None:
        devices = []
        try:
            kind, usage = device_usage()
            devices = [(f"{kind}:{index}", used, total) for index, used, total in usage]
        except Exception as error:
            self._complain(error)
        if lines := self.warnings.check(step, devices):
            say(*lines)

    def enter(self, phase: str) -> None:
        """From now on peaks belong to `phase`; the empty name is training itself."""
        if phase != self.phase:
            self._fold()
            self.phase = phase

    def take_peaks(self, *, until_now: bool = True) -> dict[str, float]:
        """The highest figures since the last call, in GB; else only until the present phase began."""
        if until_now:
            self._fold()
        peaks, self._peaks = self._peaks, {}
        return peaks

    def _fold(self) -> None:
        if self._meter is None:
            return
        prefix = f"{self.phase}_" if self.phase else ""
        if (host := self._meter.take()) is not None:
            self._note(f"{prefix}host_peak", host)
        try:
            if (device := accelerator(started=True)) is None:
                return
            for index in device.indices():
                allocated, peak, _, ever_reserved = device.memory(index)
                if not ever_reserved:
                    continue
                name = f"{device.kind}{index}"
                self._note(f"{prefix}{name}_allocated", allocated)
                # Left alone, PyTorch's counter holds the highest point since the user last reset it.
                self._note(f"{prefix}{name}_peak" if self._resets else f"{name}_high_water", peak)
                if self._resets:
                    device.reset_peaks(index)
        except Exception as error:
            self._complain(error)

    def _note(self, name: str, size: int) -> None:
        key = f"memory/{name}_gb"
        self._peaks[key] = max(self._peaks.get(key, 0.0), round(size / GB, 4))

    def _complain(self, error: Exception) -> None:
        if not self._complained:
            self._complained = True
            with contextlib.suppress(OSError, ValueError):
                print(f"memwarden: warning: cannot read device memory: {error!r}", file=sys.stderr)
