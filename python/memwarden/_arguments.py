"""Checking arguments, with errors that name them."""

import math
import os
from numbers import Real

# Steps cross into Rust as 64-bit integers, with room left to add an interval.
MAX_STEPS = 2**62


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__} {value!r}")
    return float(value)


def threshold(name: str, value: object) -> float:
    number = _number(name, value)
    if not 0 < number <= 1:
        raise ValueError(f"{name} must be in (0,1], got {value}")
    return number


def steps(name: str, value: object, *, minimum: int, unit: str = "steps") -> int:
    number = _number(name, value)
    if not math.isfinite(number) or (number > minimum and not number.is_integer()):
        raise ValueError(f"{name} must be a whole number of {unit}, got {value}")
    return min(max(minimum, int(number)), MAX_STEPS)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__} {value!r}")
    return value


def directory(name: str, value: object) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be a directory's path, got {type(value).__name__} {value!r}")
    return os.fsdecode(value)
