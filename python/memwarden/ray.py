"""Rescue for Ray Train, whose workers have no `memwarden run` above them."""

import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar, cast

__all__ = ["rescued"]

Function = TypeVar("Function", bound=Callable[..., Any])
_RAYS_DEFAULT_THRESHOLD = 0.95


def rescued(train: Function, *, out: str | os.PathLike[str] | None = None) -> Function:
    """Wraps a Ray Train worker's function. Near Ray's kill threshold, the Trainer, Lightning or `Guard` inside it
    saves and the workers exit; Ray restarts them while `FailureConfig.max_failures` lasts, and they resume.

    Saves and recordings go to `out`, which all nodes must share: by default `memwarden` in the run's own folder.
    """
    if not callable(train):
        raise TypeError(f"rescued() takes the function that each worker runs, got {train!r}")
    folder = None if out is None else os.path.abspath(out)

    # Ray counts the function's parameters, and follows `wraps` to do so.
    @functools.wraps(train)
    def in_worker(*args: Any, **kwargs: Any) -> Any:
        return _run(functools.partial(train, *args, **kwargs), folder)

    return cast(Function, in_worker)


def _kill_threshold() -> float:
    if os.environ.get("RAY_memory_monitor_refresh_ms") == "0":  # noqa: SIM112
        return 1.0
    return min(float(os.environ.get("RAY_memory_usage_threshold", _RAYS_DEFAULT_THRESHOLD)), 1.0)  # noqa: SIM112


def _runs_folder(context: Any) -> str:
    storage = context.get_storage()
    if (kind := storage.storage_filesystem.type_name) != "local":
        raise ValueError(f"memwarden can't save to {kind} storage: give rescued() a shared folder as out=")
    return os.path.join(storage.experiment_fs_path, "memwarden")


def _run(train: Callable[[], Any], out: str | None) -> Any:
    from memwarden import _native, _watch

    if _watch.is_disabled() or sys.platform != "linux":
        return train()
    from memwarden._agent import link
    from memwarden._agent.rescue import desk, hooks, saves

    context = __import__("ray.train").train.get_context()
    out, is_first = out or _runs_folder(context), context.get_world_rank() == 0
    home = os.path.join(out, "saves")
    ours = {"arguments": f"Ray Train run {context.get_experiment_name()}"}

    def whole_saves() -> list[str]:
        return [it for it in _native.whole_saves(home) if ours.items() <= saves.manifest(it).get("job", {}).items()]

    earlier = whole_saves()
    for superseded in earlier[1:] if is_first else ():
        saves.remove(superseded)
    command = [ours["arguments"]]
    watcher = _native.NodeWatcher(f"{os.getpid()} {os.urandom(8).hex()}", command, 0.9, None, out)
    link.folder, desk.folder = watcher.link, tempfile.mkdtemp(dir=watcher.link)
    plan = {"supervisor": None, "home": home, "last_resort": None, "resume": None, "earlier": earlier[:1], **ours}
    with open(f"{desk.folder}/plan", "w") as file:
        json.dump(plan, file)
    # Signals are Ray's business.
    desk.put("handles-sigterm")
    watcher.rescue(_kill_threshold(), f"{desk.folder}/save")
    hooks.install_late()
    link.send("importing", {"expects_steps": True})
    completed = False
    try:
        result, completed = train(), True
    finally:
        watcher.finish(completed)
    for spent in whole_saves() if is_first else ():
        saves.remove(spent)
    return result
