"""The random state of persistent workers that serve another loader than training's, such as an evaluation's.

Each worker writes its state to a file after every batch. The state can't be sent with the batch, since an evaluation
may end with prefetched batches that nobody receives.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import sys
import weakref
from contextlib import suppress
from typing import Any

from . import rng, state

# Running loaders, each with its workers' files.
_files: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
# From the save, for loaders whose workers have yet to start again: their fingerprints and their workers' states.
_saved: list[tuple[object, list[bytes]]] = []
# In a worker: its file, or nothing if it has none.
_own_file: str | None = None


def fingerprint(loader: Any) -> object:
    """What tells a loader from the others in a new process."""
    return type(loader.dataset).__name__, dataset_length(loader.dataset), loader.batch_size, loader.num_workers


def dataset_length(dataset: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(dataset)
    return None


def _path(parent: int | None, dataset: Any, seed: int) -> str:
    return f"{state.directory}/worker-{parent}-{dataset_length(dataset)}-{seed}"


def before_start(loader: Any, base_seed: int) -> None:
    """Gives each worker its file, which holds its saved state if there is one."""
    entry = next((it for it in _saved if it[0] == fingerprint(loader)), None)
    if entry is not None:
        _saved.remove(entry)
    _files[loader] = [_path(os.getpid(), loader.dataset, base_seed + it) for it in range(loader.num_workers)]
    weakref.finalize(loader, _remove, os.getpid(), _files[loader]).atexit = False
    for worker, path in enumerate(_files[loader]):
        _write(path, entry[1][worker] if entry else b"")


def _remove(owner: int, paths: list[str]) -> None:
    for path in paths if owner == os.getpid() else ():
        with suppress(OSError):
            os.unlink(path)


def _write(path: str, contents: bytes) -> None:
    with suppress(OSError):
        with open(f"{path}.draft", "wb") as file:
            file.write(contents)
        os.rename(f"{path}.draft", path)


def _read(path: str) -> bytes | None:
    with suppress(OSError), open(path, "rb") as file:
        return file.read()
    return None


def capture() -> list[tuple[object, list[bytes]]]:
    running = [(loader, paths) for loader, paths in _files.items() if loader._iterator is not None]
    return [*_saved, *((fingerprint(loader), [_read(it) or b"" for it in paths]) for loader, paths in running)]


def restore(saved: list[tuple[object, list[bytes]]]) -> None:
    _saved[:] = saved


def in_new_worker() -> bool:
    """Says whether this worker's state is kept."""
    global _own_file
    worker, parent = sys.modules["torch.utils.data"].get_worker_info(), multiprocessing.parent_process()
    path = _path(parent.pid, worker.dataset, worker.seed) if parent else ""
    _own_file = path if os.path.exists(path) else None
    return _own_file is not None


def restore_in_worker() -> None:
    if _own_file and (saved := _read(_own_file)):
        rng.restore(pickle.loads(saved))


def after_fetch() -> None:
    if _own_file:
        _write(_own_file, pickle.dumps(rng.capture(), protocol=4))
