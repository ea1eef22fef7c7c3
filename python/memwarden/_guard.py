"""Warnings, cleanup and peaks for a training loop of your own."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from memwarden import _arguments, _watch
from memwarden._arguments import MAX_STEPS
from memwarden._cleanup_schedule import CleanupSchedule
from memwarden._monitor import Monitor, Run

if TYPE_CHECKING:
    from pathlib import Path


class Guard:
    """A context manager around a training loop; call `step()` after each optimizer step.

    The arguments are those of `MemoryWarningCallback` and `GarbageCollectionCallback`. Given `total_steps`, it
    keeps quiet about a limit that the job will finish before reaching.

    With `save` and `load`, `memwarden run --rescue` can restart the loop. Each is given a directory. `load` is called
    on entry if there is a save to resume, and `steps_done` then says where to go on from. `save` is called within
    `step()`, which then ends the process. `save_bytes` is the memory that `save` needs.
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
        save: "Callable[[Path], object] | None" = None,
        load: "Callable[[Path], object] | None" = None,
        save_bytes: int = 0,
    ) -> None:
        if (save is not None or load is not None) and not (callable(save) and callable(load)):
            raise TypeError(f"save and load must both be functions that take a directory, got {save!r} and {load!r}")
        self._save, self._load = save, load
        self._save_bytes = _arguments.steps("save_bytes", save_bytes, minimum=0, unit="bytes")
        self._rescue: Any = None
        settings = ram_threshold, vram_threshold, check_every_steps, repeat_warning_steps
        self._monitor = Monitor(*settings, forecast=forecast, out=out, log_peaks=log_peaks, reset_peaks=reset_peaks)
        self._cleanup = CleanupSchedule(gc_steps, empty_cache_steps, disable_auto_gc)
        self._total_steps = None if total_steps is None else _arguments.steps("total_steps", total_steps, minimum=1)
        self._step = 0
        self._run: Run | None = None
        self._last_peaks: dict[str, float] = {}

    def __enter__(self) -> "Guard":
        if self._run is not None:
            raise RuntimeError("this Guard is already in use")
        self._step, self._last_peaks = 0, {}
        if self._save is not None and (agent := _watch.rescuing_agent()) is not None:
            self._rescue = agent.rescue_loop(self._save, self._total_steps)
            self._step = self._rescue.start(self._load, self._save_bytes)
        self._run = self._monitor._start_run(self._total_steps, logs=True, counts=True)
        self._cleanup._start_cleanup()
        return self

    def __exit__(self, raised: object = None, error: BaseException | None = None, *details: object) -> None:
        run, self._run = self._running(), None
        self._cleanup._stop_cleanup()
        self._monitor._stop_run(completed=raised is None or _is_clean_exit(error), error=error)
        self._last_peaks = run.take_peaks()
        if self._rescue is not None:
            self._rescue.end(completed=raised is None)

    @property
    def steps_done(self) -> int:
        """The last step that has ended: on entry 0, or that of the save being resumed."""
        return self._step

    def step(self, step: int | None = None) -> None:
        """Ends a step. Steps count from 1; a resumed job passes its own number."""
        run = self._run or self._running()
        if step is None:
            step = self._step + 1
        elif type(step) is not int or not 0 <= step < MAX_STEPS:
            if (whole := _arguments.steps("step", step, minimum=-1)) < 0:
                raise ValueError(f"step must not be negative, got {step}")
            step = whole
        self._step = step
        self._cleanup._clean(step)
        run.step(step)
        if self._rescue is not None:
            self._rescue.step(step)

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


def _is_clean_exit(error: object) -> bool:
    """`sys.exit(0)`, or the closing of a generator that holds the loop."""
    if isinstance(error, SystemExit):
        # Python exits with 1 for any other type, even 0.0.
        return error.code is None or (isinstance(error.code, int) and error.code == 0)
    return isinstance(error, GeneratorExit)
