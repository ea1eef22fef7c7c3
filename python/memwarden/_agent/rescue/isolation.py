"""Running the script's code in a forked process, so that nothing that it does reaches the job.

The copy has its own generators, caches and file positions. It can't write files, use the network or start programs.
"""

from __future__ import annotations

import ctypes
import fcntl
import gc
import io
import mmap
import os
import pickle
import select
import signal
import stat
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

from ..core import link

REFUSED_EVENTS = frozenset(
    {"os.remove", "os.rename", "os.rmdir", "os.truncate", "os.symlink", "os.link", "os.kill", "os.fork", "os.system"}
    | {"os.posix_spawn", "subprocess.Popen", "socket.connect", "socket.sendto"}
)
# Locks, counters and queues that processes share are small. A larger shared mapping holds data.
MAX_UNSHARED_BYTES = 1 << 20
MAP_FIXED = 0x10
READ_BYTES = 1 << 16


def results(produce: Callable[[], Iterator[Any]], timeout_s: float) -> list[Any]:
    """What `produce` yields in a copy of this process, until it ends, fails or runs out of time."""
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as pipe:
        try:
            with warnings.catch_warnings():
                # Python warns of a fork beside threads, in case the child hangs. This one has a time limit.
                warnings.simplefilter("ignore")
                if (pid := os.fork()) == 0:
                    _serve(produce, writing)
        except OSError:
            return []
        finally:
            os.close(writing)
        try:
            return _unpickle_all(_read(pipe, time.monotonic() + timeout_s))
        finally:
            # A job that ignores SIGCHLD has no children to wait for.
            with suppress(ChildProcessError):
                if os.waitpid(pid, os.WNOHANG)[0] == 0:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)


def _read(pipe: Any, deadline: float) -> bytes:
    poller, received = select.poll(), bytearray()
    poller.register(pipe)
    while poller.poll(max(deadline - time.monotonic(), 0) * 1000) and (more := pipe.read(READ_BYTES)):
        received += more
    return bytes(received)


def _unpickle_all(data: bytes) -> list[Any]:
    file, found = io.BytesIO(data), []
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            found.append(pickle.load(file))
    return found


def _serve(produce: Callable[[], Iterator[Any]], pipe: int) -> NoReturn:
    try:
        link.enabled, link.directory = False, ""
        # The parent's garbage may have finalizers that remove its files.
        gc.disable()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        _separate_descriptors(pipe)
        _unshare_small_mappings()
        torch = sys.modules["torch"]
        # The parent's thread pool does not exist in a fork.
        torch.set_num_threads(1)
        # `torch.save` opens its file in C++, where no audit hook sees it.
        torch._C.PyTorchFileWriter = lambda *_: _refuse_effects("os.truncate", ())
        with open(pipe, "wb") as file:
            sys.dont_write_bytecode = True
            sys.addaudithook(_refuse_effects)
            for result in produce():
                pickle.dump(result, file)
                file.flush()
    finally:
        os._exit(0)


def _refuse_effects(event: str, arguments: tuple[Any, ...]) -> None:
    if event in REFUSED_EVENTS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        # Code may respond to an `OSError` by trying again or returning another row, so this exits instead.
        raise SystemExit


def _separate_descriptors(kept: int) -> None:
    """Reopens each file for reading at the same position, and points every other descriptor at /dev/null."""
    descriptors = list(map(int, os.listdir("/proc/self/fd")))
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(descriptors) - {kept, nowhere}:
        replacement = nowhere
        with suppress(OSError):
            mode = os.fstat(descriptor).st_mode
            is_readable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if is_readable and (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                replacement = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(replacement, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(replacement, descriptor)
        if replacement not in (nowhere, descriptor):
            os.close(replacement)


def _unshare_small_mappings() -> None:
    libc = ctypes.CDLL(None)
    libc.mmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    with open("/proc/self/maps", errors="replace") as maps:
        lines = [line.split(maxsplit=5) for line in maps]
    for addresses, permissions, *rest in lines:
        start, end = (int(it, 16) for it in addresses.split("-"))
        # Reading a device's registers could have effects of its own.
        is_memory = rest[-1].startswith(("/dev/shm/", "/dev/zero", "/memfd:", "/tmp/"))
        if permissions == "rw-s" and is_memory and end - start <= MAX_UNSHARED_BYTES:
            contents, flags = ctypes.string_at(start, end - start), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED
            libc.mmap(start, end - start, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
            ctypes.memmove(start, contents, end - start)
