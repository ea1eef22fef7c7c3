"""What a load of weights cost in time and memory."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from numbers import Integral, Real

GB = 2**30

_log = logging.getLogger("memwarden")


def _amount(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")
    return float(value)


@dataclass
class Stats:
    """Times and sizes of a load. They add up over every load that is given the same object. A GB is 2**30 bytes.

    `max_memory_gb` is the peak that was counted. `measured_memory_gb` is the most that the kernel saw the whole
    process grow by during a load, and stays zero where nothing measured it.
    """

    load_time_sec: float = 0.0
    map_time_sec: float = 0.0
    quant_time_sec: float = 0.0
    current_memory_gb: float = 0.0
    total_memory_gb: float = 0.0
    max_memory_gb: float = 0.0
    total_param_num: int = 0
    measured_memory_gb: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(Stats):
            _amount(field.name, getattr(self, field.name))
        if not isinstance(self.total_param_num, Integral):
            raise TypeError(f"total_param_num must be an integer, got {self.total_param_num!r}")

    @contextmanager
    def timer(self, attr: str) -> Iterator[None]:
        """Adds the time that the body takes to the field `attr`, also when the body raises."""
        if not isinstance(attr, str):
            raise TypeError(f"attr must be the name of a field, got {type(attr).__name__}")
        times = [f.name for f in fields(self) if not f.name.endswith(("_gb", "_num"))]
        if attr not in times:
            raise ValueError(f"attr must be one of {', '.join(times)}, got {attr!r}")
        start = time.perf_counter()
        try:
            yield
        finally:
            setattr(self, attr, getattr(self, attr) + (time.perf_counter() - start))

    def mem_add(self, nbytes: float) -> None:
        """Counts bytes that were read and are now held."""
        size = _amount("nbytes", nbytes) / GB
        self.current_memory_gb += size
        self.total_memory_gb += size
        self.max_memory_gb = max(self.max_memory_gb, self.current_memory_gb)

    def mem_rm(self, nbytes: float) -> None:
        """Counts bytes that are no longer held."""
        self.current_memory_gb -= _amount("nbytes", nbytes) / GB

    def log_time_info(self, weight_format: str) -> None:
        """Logs the three times to the `memwarden` logger, at INFO."""
        _log.info(
            "Time usage: %s loading: %.3f sec; Pre-quantization mapping: %.3f sec; Quantization: %.3f sec",
            weight_format,
            self.load_time_sec,
            self.map_time_sec,
            self.quant_time_sec,
        )

    def log_mem_usage(self) -> None:
        """Logs the counted peak and, where there is one, the measured peak, at INFO."""
        _log.info(
            "RAM usage: Peak RAM: %.3f GB. Total bytes loaded from disk: %.3f GB",
            self.max_memory_gb,
            self.total_memory_gb,
        )
        if self.measured_memory_gb:
            _log.info(
                "Measured peak: the process grew by %.3f GB, including what the caller allocated (counted: %.3f GB)",
                self.measured_memory_gb,
                self.max_memory_gb,
            )
