"""Which of rescue's modules goes with each of the job's. None is imported until its framework is."""

from __future__ import annotations

import os
import sys

from .. import imports, steps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

    Hook = Callable[[ModuleType], None]

OURS = {
    "torch.utils.data.dataloader": "loaders",
    "transformers.trainer_callback": "huggingface",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}


def add_to(hooks: dict[str, Hook]) -> None:
    for theirs, ours in OURS.items():
        hooks[theirs] = _after(hooks.get(theirs), ours)


def install_late() -> None:
    """For a process that has no agent, and may have imported its frameworks already."""
    hooks = dict(steps.HOOKS)
    add_to(hooks)
    for name in [name for name in hooks if name in sys.modules]:
        hooks.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, imports.Watcher(hooks))
    os.register_at_fork(after_in_child=steps.forget)


def _after(earlier: Hook | None, ours: str) -> Hook:
    def hook(module: ModuleType) -> None:
        if earlier is not None:
            earlier(module)
        __import__(ours, globals(), fromlist=["install"], level=1).install(module)

    return hook
