"""Reporting a device's out-of-memory errors, also those that the job catches.

PyTorch raises one class for every backend. When an instance is made, everything that filled the device is still alive,
so the census is taken then. The traceback is attached later, and is read when the error is dropped or ends the process.
"""

from __future__ import annotations

import os
import re
import sys
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from ..core import link
from ..core.frames import MAX_FRAMES, Frames, place, stack
from ..progress import steps
from . import cuda_graphs, oom_handlers, readings
from .accelerator import accelerator

if TYPE_CHECKING:
    from ..core.protocol import DeviceError, DeviceErrorReport

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# The first few errors are the likeliest to matter, so each is reported.
ALWAYS_REPORTED = 3
# Later reports are this many times their own cost apart, which keeps them to 1% of the job's time.
BACKOFF_FACTOR = 100
# Trainers and launchers wrap an error a few times at most.
MAX_CHAINED_ERRORS = 4
# PyTorch's message, with its list of processes, fits in this.
MAX_CHARACTERS = 4000
# Ranks tend to fail together, and the socket's queue is short. A tenth of a second lets the watcher drain it.
SEND_ATTEMPTS, SEND_RETRY_S = 5, 0.02
_WORDINGS = (
    r"(CUDA|HIP|[XN]PU|MPS backend)( error:| driver error:)? out of memory",
    r"CUBLAS_STATUS_ALLOC_FAILED",
    # cudaMallocAsync, Triton, and NCCL or RCCL.
    r"Allocation on device( \d+ would exceed|\s*$)",
    r"Triton Error \[(CUDA|HIP)\]:.* out of memory",
    r"(Cuda|HIP) failure (\d+ )?'out of memory'|Failed to CUDA (calloc|malloc)",
    # vLLM and SGLang, which check their memory before they start.
    r"No available memory for the cache blocks|\([\d.]+ GiB KV cache is needed",
    r"Free memory on device .* on startup is less than desired",
    r"(Not enough memory|no GPU memory for the KV).*mem-fraction-static",
)
_OUT_OF_MEMORY = re.compile("|".join(_WORDINGS), re.MULTILINE)
# DataParallel raises a replica's error anew, with its traceback in the text.
_FROM_REPLICA = re.compile(r"Caught \w+ in replica")


class History:
    def __init__(self) -> None:
        self.count = 0
        self.next_report = 0.0
        # The last error that was reported, by its id, and the message.
        self.last: tuple[int, DeviceErrorReport] | None = None
        self.latest_message: DeviceErrorReport | None = None


history = History()


def install(error_class: Any) -> None:
    created, dropped, initialise = link.guarded(_on_created), link.guarded(_on_dropped), error_class.__init__
    finalizing = sys.is_finalizing

    def __init__(self: BaseException, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        created(self)

    def __del__(self: BaseException) -> None:
        if not finalizing():
            dropped(self)

    error_class.__init__, error_class.__del__ = __init__, __del__


def report_fatal(error: BaseException | None) -> None:
    """The process is ending on this error, which may have been raised in place of a device's."""
    for _ in range(MAX_CHAINED_ERRORS):
        if error is None:
            return
        if text := _oom_text(error):
            if history.last is None or history.last[0] != id(error):
                # An error from another library has not been counted, and must not be taken for one caught earlier.
                if (earlier := history.latest_message) and not text.startswith(earlier["text"]):
                    history.count = max(history.count, earlier["error"]["number"] + 1)
                _report(error, _traceback(error))
            return _on_dropped(error, fatal=True)
        error = error.__cause__ or error.__context__


def _oom_text(error: BaseException) -> str:
    text = " ".join(word for word in error.args if type(word) is str)
    found = _OUT_OF_MEMORY.search(text)
    return text[found.start() :][:MAX_CHARACTERS] if found else ""


def _on_created(error: BaseException) -> None:
    if history.latest_message and _oom_text(error) and _FROM_REPLICA.match(str(error)):
        history.last = id(error), history.latest_message
    elif link.directory and _oom_text(error):
        history.count += 1
        if history.count <= ALWAYS_REPORTED or monotonic() >= history.next_report:
            _report(error, stack(sys._getframe()))


def _on_dropped(error: BaseException, fatal: bool = False) -> None:
    if history.last is None or history.last[0] != id(error):
        return
    (_, message), history.last = history.last, None
    facts, began = message["error"], monotonic()
    # Before 3.12 the instance is made only where the error is first caught. The frames that the error left were off the
    # stack by then, so their locals can be named only now.
    if (fatal or sys.version_info < (3, 12)) and "roles" in facts and facts["step"] == steps.count.step:
        from . import device_census, ineffective

        unwound = [trace.tb_frame for trace in _traces(error)]
        device_census.serve(facts["pool"], unwound, at_error=True)
        facts["ineffective"] = facts.get("ineffective") or ineffective.find(unwound)
        history.next_report += BACKOFF_FACTOR * (monotonic() - began)
    frames = [] if _FROM_REPLICA.match(str(error)) else _traceback(error)
    # A traceback ends where the error was caught. The callers come from the stack saved when it was made.
    functions = [it[::2] for it in message["frames"]]
    if frames and not fatal and frames[-1][::2] in functions:
        frames += message["frames"][functions.index(frames[-1][::2]) + 1 :]
    del frames[MAX_FRAMES:]
    history.latest_message = {**message, "error": {**facts, "fatal": fatal}, "frames": frames or message["frames"]}
    _send(history.latest_message)


def _report(error: BaseException, frames: Frames) -> None:
    began, device, text = monotonic(), accelerator(started=True), _oom_text(error)
    if device is None:
        return
    steps.flush()
    # This comes first, so that the watcher asks the driver while this process still holds its memory.
    readings.report(at_error=True)
    named = re.search(r"(?:[GN]PU|on device) (\d+)\b", text)
    index = int(named[1]) if named and int(named[1]) in device.indices() else device.current()
    pool, figures = f"{device.kind}:{index}", device.figures(index) or {"allocated": 0, "reserved": 0}
    facts: DeviceError = {
        "pool": pool,
        "number": max(history.count, 1),
        "step": steps.count.step,
        "allocated_bytes": figures["allocated"],
        "cached_bytes": max(0, figures["reserved"] - figures["allocated"]),
        "graph_bytes": cuda_graphs.idle_bytes(index, figures["reserved"], at_error=False),
        "probing": any(oom_handlers.is_batch_size_finder(file) for file, _, _ in frames),
        "allocator_variable": _allocator_variable(device.kind),
    }
    if not facts["probing"]:
        from ..census import roots
        from . import device_census, ineffective

        facts["ineffective"] = ineffective.find(roots.frames())
        facts["roles"] = device_census.serve(pool, at_error=True)
    history.last = id(error), {"text": text, "frames": frames[:MAX_FRAMES], "error": facts}
    history.latest_message = history.last[1]
    _send(history.latest_message)
    history.next_report = monotonic() + BACKOFF_FACTOR * (monotonic() - began)


def _send(message: DeviceErrorReport) -> None:
    for _ in range(SEND_ATTEMPTS):
        if link.send({"device_error": message}) or not os.path.exists(link.directory):
            return
        sleep(SEND_RETRY_S)


def _allocator_variable(kind: str) -> str | None:
    """The variable in which to advise expandable segments, if they are off.

    PyTorch reads only the first that is set.
    """
    names = {"cuda": ALLOCATOR_VARIABLES, "npu": ("PYTORCH_NPU_ALLOC_CONF",), "xpu": ALLOCATOR_VARIABLES[2:]}.get(kind)
    name = names and next((name for name in names if name in os.environ), names[0])
    return name if name and "expandable_segments:True" not in os.environ.get(name, "").replace(" ", "") else None


def _traces(error: BaseException) -> list[Any]:
    traces, trace = [], error.__traceback__
    while trace is not None:
        traces.append(trace)
        trace = trace.tb_next
    return traces


def _traceback(error: BaseException) -> Frames:
    return [place(trace.tb_frame, trace.tb_lineno) for trace in reversed(_traces(error))]
