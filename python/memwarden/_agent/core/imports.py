"""Watching imports, so that a framework is hooked only after the job itself has loaded it."""

from __future__ import annotations

import sys
from _thread import get_ident
from time import monotonic

from . import link, packages, requests, stdlib, waker
from .hooks import REHEARSAL

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from .hooks import Hook, Purpose

# Memory that grows during imports is not a leak, so a burst of this many new modules is reported.
BURST_MODULES = 25
# Reports this far apart keep up with the watcher's sampling.
BURST_SECONDS = 0.25


class _NotifyingLoader:
    """Wraps a loader to report when its module has run. It puts the real loader back before the module runs."""

    def __init__(self, loader: Any, on_loaded: Callable[[str], None]) -> None:
        self.loader, self.on_loaded = loader, on_loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        name = module.__spec__.name
        self.loader.exec_module(module)
        self.on_loaded(name)


class ImportWatcher:
    """A finder that only observes imports.

    Each hooked module is loaded in the middle of its package, so another import always follows, and the hook is
    installed then. A module's loader is wrapped only if its hook must be in place before anyone can use the module.
    """

    def __init__(self) -> None:
        self.expects_steps = False
        # A rehearsal sets this, to be told of a hook that failed and of its module's name.
        self.on_failure: Callable[[str, Exception], None] | None = None
        self._purposes: set[Purpose] = set()
        # What loads each framework's file, until it has been loaded.
        self._unloaded: dict[str, Callable[[str], ModuleType]] = {}
        self._frameworks: list[ModuleType] = []
        self._scheduled: set[Hook] = set()
        # Hooks by the module that they wait for, and those modules whose import has begun.
        self._pending: dict[str, list[Hook]] = {}
        self._importing: list[str] = []
        self._reported_at, self._reported_modules = monotonic(), len(sys.modules)
        self._on_import_guarded = link.guarded(self._on_import)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if requests.serving_thread == get_ident():
            stdlib.refuse_if_shadowed(name)
        self._on_import_guarded(name)
        is_rehearsal = REHEARSAL in self._purposes
        if name not in self._pending or not (is_rehearsal or any(hook.at_once for hook in self._pending[name])):
            return None
        others: list[Any] = [it for it in sys.meta_path if it is not self and hasattr(it, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None and type(spec.loader) is not _NotifyingLoader:
            spec.loader = _NotifyingLoader(spec.loader, self._install if is_rehearsal else link.guarded(self._install))
        return spec  # type: ignore[no-any-return]

    def invalidate_caches(self) -> None:
        pass

    def add_frameworks(self, names: Iterable[str], load: Callable[[str], ModuleType]) -> None:
        self._unloaded.update(dict.fromkeys(names, load))

    def enable(self, purposes: tuple[Purpose, ...], hooks: Iterable[Hook]) -> None:
        self._purposes.update(purposes)
        for package in list(self._unloaded):
            if package in self._unloaded and (sys.modules.get(package) is not None or REHEARSAL in purposes):
                self._load_framework(package)
        self._schedule_hooks(hooks)
        self._install_ready_hooks()

    def _on_import(self, name: str) -> None:
        self._install_ready_hooks()
        packages.add(name)
        # `ctypes` imports this once its classes are made, and the job may import nothing more before it uses them.
        if name == "ctypes._endian":
            waker.hook_ctypes(sys.modules["ctypes"])
        package, _, submodule = name.partition(".")
        # Libraries look up a top-level name just to see whether it is installed.
        if submodule and package in self._unloaded:
            self._load_framework(package)
            self._schedule_hooks()
        if name in self._pending:
            self._importing.append(name)
        self._report_burst()

    def _load_framework(self, package: str) -> None:
        if load := self._unloaded.pop(package, None):
            self._frameworks.append(load(package))

    def _schedule_hooks(self, others: Iterable[Hook] = ()) -> None:
        for hook in [*(it for framework in self._frameworks for it in framework.HOOKS), *others]:
            if hook.purpose in self._purposes and hook not in self._scheduled:
                self._scheduled.add(hook)
                self._pending.setdefault(hook.module, []).append(hook)
                if hook.module in sys.modules:
                    self._importing.append(hook.module)

    def _install_ready_hooks(self) -> None:
        # A hook may import, which comes back here.
        for name in self._importing[:]:
            module = sys.modules.get(name)
            if module is not None and not getattr(module.__spec__, "_initializing", False):
                self._install(name)

    def _install(self, name: str) -> None:
        self._importing = [other for other in self._importing if other != name]
        for hook in self._pending.pop(name, ()):
            try:
                hook.install(sys.modules[name])
            except Exception as error:
                if self.on_failure is None:
                    raise
                self.on_failure(name, error)
            link.log(f"hooked {name} for {hook.purpose.name}")
        # A hook's own modules may be loaded only now.
        if own_code := sys.modules.get(f"{__package__}.own_code"):
            own_code.catch_up()

    def _report_burst(self) -> None:
        modules = len(sys.modules)
        # What a census imports is not the job's start-up.
        if requests.serving_thread is not None:
            self._reported_modules = modules
        elif modules > self._reported_modules + BURST_MODULES and monotonic() > self._reported_at + BURST_SECONDS:
            self._reported_at, self._reported_modules = monotonic(), modules
            has_trainer = any(name in sys.modules for it in self._frameworks for name in it.TRAINER_MODULES)
            link.send({"importing": {"expects_steps": self.expects_steps or has_trainer}})


watcher = ImportWatcher()


def enable(*purposes: Purpose, hooks: Iterable[Hook] = ()) -> None:
    """Installs these hooks and the frameworks' own, each once: now if its module is loaded, or else when it is."""
    if watcher not in sys.meta_path:
        sys.meta_path.insert(0, watcher)
    watcher.enable(purposes, hooks)
