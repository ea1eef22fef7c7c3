"""A memory guardian for machine-learning jobs."""

from importlib import import_module

from memwarden._native import __version__ as __version__

# Type checkers take this name as true; importing it from `typing` would cost more than the whole package.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from memwarden._stats import Stats as Stats

# Each public name and its module, which is imported on first use.
_HOMES = {
    "Stats": "_stats",
}

__all__ = ["__version__", *_HOMES]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'memwarden' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"memwarden.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
