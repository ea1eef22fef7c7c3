"""A memory guardian for machine-learning jobs."""

from importlib import import_module

from memwarden._native import __version__ as __version__

# Type checkers take this name as true; importing it from `typing` would cost more than the whole package.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from memwarden._bandwidth import measure_bandwidth as measure_bandwidth
    from memwarden._bandwidth import profile_transfer_bandwidth as profile_transfer_bandwidth
    from memwarden._cleanup import GarbageCollectionCallback as GarbageCollectionCallback
    from memwarden._guard import Guard as Guard
    from memwarden._huggingface import MemoryWarningCallback as MemoryWarningCallback
    from memwarden._native import get_ram_usage as get_ram_usage
    from memwarden._readings import empty_cache as empty_cache
    from memwarden._readings import get_vram_usage as get_vram_usage
    from memwarden._readings import peak_device_memory as peak_device_memory
    from memwarden._readings import print_cpu_memory_info as print_cpu_memory_info
    from memwarden._readings import print_device_mem_info as print_device_mem_info
    from memwarden._readings import reset_peak_device_memory as reset_peak_device_memory
    from memwarden._stats import Stats as Stats
    from memwarden._weights import load_into as load_into
    from memwarden._weights import load_weights as load_weights

# Each public name and its module, which is imported on first use.
_HOMES = {
    "measure_bandwidth": "_bandwidth",
    "profile_transfer_bandwidth": "_bandwidth",
    "GarbageCollectionCallback": "_cleanup",
    "Guard": "_guard",
    "MemoryWarningCallback": "_huggingface",
    "load_ipython_extension": "_notebook",
    "unload_ipython_extension": "_notebook",
    "get_ram_usage": "_native",
    "empty_cache": "_readings",
    "get_vram_usage": "_readings",
    "peak_device_memory": "_readings",
    "print_cpu_memory_info": "_readings",
    "print_device_mem_info": "_readings",
    "reset_peak_device_memory": "_readings",
    "Stats": "_stats",
    "load_into": "_weights",
    "load_weights": "_weights",
}

# `import *` and `help()` must work without transformers.
__all__ = ["__version__", *(name for name, home in _HOMES.items() if home not in ("_huggingface", "_notebook"))]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'memwarden' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"memwarden.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
