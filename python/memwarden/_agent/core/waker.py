"""Being woken for a request, in a process that takes no steps. No signal is used, so no system call is interrupted.

A native thread (`crates/waker`) sleeps until the watcher wakes it, and then has the main thread call `on_wake` between
two bytecodes. Forks and namespace calls expect a single thread. So the native thread stops during a fork, and stops
permanently once the job uses namespaces.
"""

from __future__ import annotations

import _imp
import atexit
import os
import sys
from _frozen_importlib import ModuleSpec
from _thread import allocate_lock, get_ident

from . import link, requests

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, ModuleType
    from typing import Any

# The kernel refuses these to a process with more than one thread.
NAMESPACE_CALLS = ("unshare", "setns")
# This is longer than a census may take. It is reached only if the census waits for something the main thread holds.
CENSUS_TIMEOUT_S = 10.0

_native: Any = None
_pid = _main_thread = 0
_held_by_our_thread = allocate_lock()
_serve = link.guarded(requests.serve)


def start() -> None:
    """Starts the native thread. Call it from the main thread."""
    global _native, _pid, _main_thread
    if sys.implementation.name != "cpython" or "t" in sys.abiflags:
        return
    try:
        if _native is None:
            _native = _imp.create_dynamic(ModuleSpec("_memwarden_waker", None, origin=f"{link.directory}/waker.so"))
            _install_handlers()
        descriptor = os.open(f"{link.directory}/wake", os.O_RDONLY)
    except (ImportError, OSError) as error:
        link.log(f"requests are served only at steps and fetches: {error}")
        return
    _pid, _main_thread = os.getpid(), get_ident()
    link.wakeable = _native.start(descriptor, on_wake, _on_blocked)
    os.close(descriptor)


def stop() -> None:
    if link.wakeable:
        link.wakeable = False
        _native.stop()


def _at_exit() -> None:
    link.was_wakeable_at_exit = link.wakeable
    stop()


def give_up(reason: str) -> None:
    if link.wakeable:
        stop()
        link.send({"hello": {}})
        link.log(f"no longer woken between steps: {reason}")


def _is_importing(frame: FrameType | None) -> bool:
    """Whether the job is in an import that a census must not interrupt.

    A census imports too, but `importlib` is not reentrant, and a standard module could be half initialized.
    """
    if frame is not None and frame.f_code.co_filename.startswith("<frozen importlib"):
        return True
    while frame is not None:
        if frame.f_code.co_name == "<module>" and _package(frame) in sys.stdlib_module_names:
            return True
        frame = frame.f_back
    return False


def _package(frame: FrameType) -> str:
    name = dict.get(frame.f_globals, "__name__")
    return name.partition(".")[0] if type(name) is str else ""


def on_wake() -> None:
    """Serves requests on the main thread. It can run inside a compiled step, so it turns the compiler's tracing off."""
    swap = link.swap_frame_callback
    callback = swap(None) if swap else None
    try:
        # A forked child can inherit this pending call, and runs it before its fork handlers.
        if _pid == os.getpid() and _wait_for_our_thread() and not _is_importing(sys._getframe().f_back):
            _serve(False)
    except (RecursionError, MemoryError):
        # The job is at the end of its stack or its memory, and the watcher will wake it again.
        pass
    finally:
        if swap:
            swap(callback)


def _wait_for_our_thread() -> bool:
    """Waits for a census on our own thread, so that the job stands still whichever thread takes it."""
    if is_free := _held_by_our_thread.acquire(timeout=CENSUS_TIMEOUT_S):
        _held_by_our_thread.release()
    return is_free


def _on_blocked() -> None:
    """Serves requests on our own thread, while the main one sleeps, waits for workers or is in a long native call."""
    with _held_by_our_thread:
        frame = sys._current_frames().get(_main_thread)
        # A census is unsafe inside PyTorch, since a backward pass frees its graph without the GIL.
        if frame is None or _package(frame) == "torch" or _is_importing(frame):
            return
        del frame
        _serve(False, False)


def _before_fork() -> None:
    # If another thread forks, the process has several threads anyway, so pausing would not help.
    if link.wakeable and get_ident() == _main_thread:
        _native.pause()


def _in_child() -> None:
    global _pid, _main_thread, _held_by_our_thread
    _pid, _main_thread, _held_by_our_thread = os.getpid(), get_ident(), allocate_lock()


def _install_handlers() -> None:
    atexit.register(_at_exit)
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
    os.register_at_fork(after_in_parent=_native.resume_after_fork, after_in_child=_native.resume_after_fork)
    for name in NAMESPACE_CALLS:
        if hasattr(os, name):
            setattr(os, name, _with_one_thread(getattr(os, name)))
    if "ctypes" in sys.modules:
        hook_ctypes(sys.modules["ctypes"])


def _with_one_thread(function: Callable[..., None]) -> Callable[..., None]:
    def call(*args: Any, **kwargs: Any) -> None:
        give_up("the job uses namespaces")
        function(*args, **kwargs)

    return call


def hook_ctypes(module: ModuleType) -> None:
    """Notices namespace calls made through `ctypes`, which is the only way to make them before Python 3.12."""
    if _native is None:
        return
    look_up = module.CDLL.__getitem__

    def __getitem__(library: object, name_or_ordinal: object) -> object:
        if name_or_ordinal in NAMESPACE_CALLS:
            give_up("the job uses namespaces")
        return look_up(library, name_or_ordinal)

    module.CDLL.__getitem__ = __getitem__
