"""A double of PyTorch's accelerator interface, with a simulated link, for machines that have no accelerator.

`DOUBLE_KIND` names the backend, and `DOUBLE_OLD` leaves out the device-neutral functions. It notes every call that
would start the real backend or open a context.
"""

import contextlib
import os
import sys
import weakref
from types import SimpleNamespace

__version__ = "0.double"
GIB = 2**30
KIND = os.environ.get("DOUBLE_KIND", "cuda")
LATENCY_S = 1e-5
# By whether a copy goes to the device, and whether its host side is pinned.
RATES = {(True, True): 24 * GIB, (False, True): 20 * GIB, (True, False): 9 * GIB, (False, False): 0.5 * GIB}
uint8 = "uint8"
state = SimpleNamespace(started=False, current=0, stream=None, calls=[], contexts=set(), free=60 * GIB)
# For each device, and for pinned memory: bytes allocated, their peak, bytes reserved, and their peak.
pools = {0: [0] * 4, 1: [0] * 4, "pinned": [0] * 4}


def take(pool, size):
    allocated, peak, reserved, reserved_peak = pools[pool]
    allocated += size
    pools[pool][:] = allocated, max(peak, allocated), max(reserved, allocated), max(reserved_peak, allocated)


def start(context=None):
    state.started = True
    state.contexts |= {context} - {None}


class Tensor:
    def __init__(self, size, dtype=None, device="cpu", pin_memory=False):
        self.size, self.pinned, self.on_device = size, pin_memory, device != "cpu"
        if self.on_device or pin_memory:
            pool = "pinned" if pin_memory else int(device[-1])
            start(state.current if pin_memory else pool)
            take(pool, size)
            weakref.finalize(self, take, pool, -size)

    def __getitem__(self, part):
        assert part.stop <= self.size
        view = Tensor(part.stop)
        view.pinned, view.on_device = self.pinned, self.on_device
        return view

    def copy_(self, source, non_blocking=False):
        if state.stream:
            state.stream.clock += LATENCY_S + self.size / RATES[self.on_device, self.pinned or source.pinned]


empty = ones = Tensor


class Stream:
    def __init__(self, index):
        start(index)
        self.clock = self.finished = 0.0

    def wait_event(self, event):
        self.clock = max(self.clock, event.at)

    def wait_stream(self, other):
        self.clock = max(self.clock, other.clock)

    def synchronize(self):
        self.finished = self.clock


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self, stream):
        self.stream, self.at = stream, stream.clock

    def elapsed_time(self, later):
        assert later.at <= later.stream.finished, "the event has not completed"
        return 1000 * (later.at - self.at)


@contextlib.contextmanager
def _setting(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    yield
    setattr(state, name, before)


def _allocator(interface):
    def memory_stats(index):
        state.calls.append((interface, "memory_stats"))
        names = (f"{what}_bytes.all.{when}" for what in ("allocated", "reserved") for when in ("current", "peak"))
        return dict(zip(names, pools[index], strict=True))

    def reset_peak_memory_stats(index):
        state.calls.append((interface, "reset_peak_memory_stats"))
        pools[index][1::2] = pools[index][::2]

    def empty_cache():
        state.calls.append((interface, "empty_cache"))
        for index in (0, 1):
            pools[index][2] = pools[index][0]

    return {function.__name__: function for function in (memory_stats, reset_peak_memory_stats, empty_cache)}


def _empty_pinned():
    pools["pinned"][2] = pools["pinned"][0]


backend = SimpleNamespace(
    is_initialized=lambda: state.started,
    device_count=lambda: 2,
    current_device=lambda: start() or state.current,
    # The second board is the faster, so CUDA numbers it first.
    get_device_properties=lambda index: start() or SimpleNamespace(total_memory=64 * GIB, uuid=f"{1 - index}abc"),
    mem_get_info=lambda index: start(index) or (state.free, 64 * GIB),
    synchronize=lambda: start(state.current) or state.calls.append(("own", "synchronize")),
    device=lambda index: _setting("current", index),
    stream=lambda stream: _setting("stream", stream),
    Stream=Stream,
    Event=Event,
    **_allocator("own"),
)
_C = SimpleNamespace(_host_emptyCache=_empty_pinned)
if KIND == "mps":
    sys.platform = "darwin"
    backends = SimpleNamespace(mps=SimpleNamespace(is_available=lambda: True))
    backend = SimpleNamespace(
        device_count=lambda: 1,
        current_allocated_memory=lambda: pools[0][0],
        driver_allocated_memory=lambda: pools[0][2],
        recommended_max_memory=lambda: 64 * GIB,
        synchronize=backend.synchronize,
        empty_cache=backend.empty_cache,
    )
globals()[KIND] = backend
if not os.environ.get("DOUBLE_OLD"):
    _kind = SimpleNamespace(type=KIND)
    accelerator = SimpleNamespace(current_accelerator=lambda: _kind, empty_host_cache=_empty_pinned)
    vars(accelerator).update(_allocator("neutral"))
