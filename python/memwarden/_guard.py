"""Warnings, cleanup and peaks for a training loop of your own."""

import contextlib
import os
from collections.abc import Iterator

from memwarden import _arguments
from memwarden._cleanup import Cleanup
from memwarden._monitor import Monitor, Run


class Guard:
    """A context manager around a training loop; call `step()` after each optimizer step.

    The arguments are those of `MemoryWarningCallback` and `GarbageCollectionCallback`. Given `total_steps`, it
    keeps quiet about a limit that the job will finish before reaching.
    """

    def __init__(
        self,
        ram_threshold: float = 0.90,
        vram_threshold: float = 0.90,
        check_every_steps: int = 10,
        repeat_warning_steps: int = 200,
        *,
        total_steps: int | None = None,
        gc_steps: int = 0,
        empty_cache_steps: int = 0,
        disable_auto_gc: bool = False,
        forecast: bool = True,
        out: str | os.PathLike[str] | None = None,
        log_peaks: bool = True,
        reset_peaks: bool = False,
    ) -> None:
        settings = ram_threshold, vram_threshold, check_every_steps, repeat_warning_steps
        self._monitor = Monitor(*settings, forecast=forecast, out=out, log_peaks=log_peaks, reset_peaks=reset_peaks)
        self._cleanup = Cleanup(gc_steps, empty_cache_steps, disable_auto_gc)
        self._total_steps = None if total_steps is None else _arguments.steps("total_steps", total_steps, least=1)
        self._step = 0
        self._run: Run | None = None
        self._last_peaks: dict[str, float] = {}

    def __enter__(self) -> "Guard":
        if self._run is not None:
            raise RuntimeError("this Guard is already in use")
        self._step, self._last_peaks = 0, {}
        self._run = self._monitor._start_run(self._total_steps, logs=True, counts=True)
        self._cleanup._start_cleanup()
        return self

    def __exit__(self, raised: object = None, *details: object) -> None:
        run, self._run = self._running(), None
        self._cleanup._stop_cleanup()
        self._monitor._stop_run(completed=raised is None)
        self._last_peaks = run.take_peaks()

    def step(self, step: int | None = None) -> None:
        """Ends a step. Steps count from 1; a resumed job passes its own number."""
        run = self._run or self._running()
        if step is None:
            step = self._step + 1
        elif type(step) is not int or not 0 <= step < 2**62:
            if (whole := _arguments.steps("step", step, least=-1)) < 0:
                raise ValueError(f"step must not be negative, got {step}")
            step = whole
        self._step = step
        self._cleanup._clean(step)
        run.step(step)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Keeps the peaks inside this block apart, under `name`."""
        if not isinstance(name, str):
            raise TypeError(f"a phase's name must be a string, got {type(name).__name__} {name!r}")
        if not name or not name.isprintable():
            raise ValueError(f"a phase's name must be printable and not empty, got {name!r}")
        run = self._running()
        outer = run.phase
        run.enter(name)
        try:
            yield
        finally:
            run.enter(outer)

    def peaks(self) -> dict[str, float]:
        """The highest memory use since the last call, in GB, named for a logger: `memory/host_peak_gb` and so on."""
        if self._run is not None:
            return self._run.take_peaks()
        peaks, self._last_peaks = self._last_peaks, {}
        return peaks

    def _running(self) -> Run:
        if self._run is None:
            raise RuntimeError("this Guard is not running: use it as `with Guard() as guard:`")
        return self._run
