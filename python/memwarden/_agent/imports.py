"""Noticing imports, so that a framework is hooked only after the job itself has loaded it."""

from __future__ import annotations

import sys
from time import monotonic

from . import link

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

TRAINERS = ("transformers.trainer", "lightning.pytorch.trainer", "pytorch_lightning.trainer")
BURST_MODULES = 25
BURST_SECONDS = 0.25

# The modules that the job has asked for, by package, less the standard library's.
packages: dict[str, dict[str, None]] = {}


class Watcher:
    """A finder that finds nothing. Each hooked module is loaded in the middle of its package, so a later
    import always follows it, and no loader has to be wrapped."""

    def __init__(self, hooks: dict[str, Callable[[ModuleType], None]]) -> None:
        self.hooks = hooks
        self.loading: list[str] = []
        self.told = (monotonic(), len(sys.modules))
        self.notice = link.guarded(self._notice)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self.notice(name)

    def invalidate_caches(self) -> None:
        pass

    def _notice(self, name: str) -> None:
        for loaded in self.loading[:]:
            module = sys.modules.get(loaded)
            if module is not None and not getattr(module.__spec__, "_initializing", False):
                hook = self.hooks.pop(loaded, None)
                self.loading = [other for other in self.loading if other != loaded]
                if hook is not None:
                    hook(module)
        package = name.partition(".")[0]
        if package not in sys.stdlib_module_names:
            packages.setdefault(package, {})[name] = None
        if name in self.hooks:
            self.loading.append(name)
        if len(sys.modules) > self.told[1] + BURST_MODULES and monotonic() > self.told[0] + BURST_SECONDS:
            self.told = (monotonic(), len(sys.modules))
            link.send("importing", {"expects_steps": any(trainer in sys.modules for trainer in TRAINERS)})
