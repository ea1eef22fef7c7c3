"""Which of rescue's modules goes with each of the job's. None is imported until its framework is."""

from __future__ import annotations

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


def _after(earlier: Hook | None, ours: str) -> Hook:
    def hook(module: ModuleType) -> None:
        if earlier is not None:
            earlier(module)
        __import__(ours, globals(), fromlist=["install"], level=1).install(module)

    return hook
