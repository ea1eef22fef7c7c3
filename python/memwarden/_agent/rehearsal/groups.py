"""Process groups that wait for nobody, so that a rank can run without its peers."""

from __future__ import annotations

import os
from functools import cache
from importlib import import_module
from typing import Any

import torch

from ..core.hooks import REHEARSAL, Hook
from ..core.patching import around
from . import findings, labels, ranks

NCCL_ID_BYTES = 128
# These settings switch off what needs absent peers: PyTorch's monitoring threads, and NCCL's start for many ranks.
SETTINGS = {
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_RANKS_PER_ROOT": str(1 << 30),
    "TORCH_DIST_INIT_BARRIER": "0",
}
# What these methods allocate is communication.
COMMUNICATING = {
    "torch.nn.parallel.distributed": ("DistributedDataParallel", "_ddp_init_helper"),
    "torch.distributed.fsdp._flat_param": ("FlatParamHandle", "unshard", "pre_unshard"),
    **{
        f"torch.distributed.{it}._fsdp_param_group": ("FSDPParamGroup", "unshard", "wait_for_unshard", "post_backward")
        for it in ("fsdp._fully_shard", "_composable.fsdp")
    },
}


class Groups:
    # The device that the job has bound its groups to.
    device: Any = None
    # Every rank runs, so the ranks can use a real rendezvous.
    meet = False


@cache
def _lone_store(base: type) -> Any:
    """The store is cached to keep its Python object alive, since PyTorch holds only the C++ object."""

    class LoneStore(base):  # type: ignore[misc]
        """A store that never waits. A rank would wait only for NCCL's id, which the stand-in does not read."""

        def __init__(self) -> None:
            super().__init__()
            self.entries: dict[str, bytes] = {}

        def set(self, key: str, value: str | bytes) -> None:
            self.entries[key] = value.encode() if isinstance(value, str) else value

        def get(self, key: str) -> bytes:
            return self.entries.get(key, bytes(NCCL_ID_BYTES))

        def add(self, key: str, amount: int) -> int:
            self.set(key, str(total := int(self.entries.get(key, 0)) + amount))
            return total

        def compare_set(self, key: str, expected: Any, desired: Any) -> bytes:
            self.set(key, desired)
            return self.entries[key]

        def check(self, keys: list[str]) -> bool:
            return all(it in self.entries for it in keys)

        def delete_key(self, key: str) -> bool:
            return self.entries.pop(key, None) is not None

        def num_keys(self) -> int:
            return len(self.entries)

        def wait(self, *_: Any) -> None:
            pass

    return LoneStore()


def _place(url: str, rank: int, world: int) -> tuple[int, int]:
    query = dict(it.partition("=")[::2] for it in url.partition("?")[2].split("&"))
    given = {"rank": (rank, "RANK"), "world_size": (world, "WORLD_SIZE")}
    found = [own if own >= 0 else query.get(name, os.environ.get(variable)) for name, (own, variable) in given.items()]
    return (-1, -1) if None in found else (int(found[0]), int(found[1]))  # type: ignore[arg-type]


def install(module: Any) -> None:
    os.environ.update(SETTINGS)

    @around(module, "rendezvous", required=True)
    def _(meet: Any, url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Any:
        own, world = _place(url, rank, world_size)
        if world < 0 or Groups.meet:
            return meet(url, rank, world_size, **kwargs)
        if world > 1:
            ranks.join(own, world)
        return iter([(_lone_store(module.Store), own, world)])

    @around(module, "_new_process_group_helper", required=True)
    def _(create: Any, size: int, rank: int, members: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        Groups.device = device = kwargs.get("device_id") or (Groups.device if module.is_initialized() else None)
        # Gloo would wait for its peers, and a group that is split from another can't know its size.
        if ranks.JOINED_VARIABLE in os.environ:
            import_module("torch.testing._internal.distributed.fake_pg")
            words = "cpu:fake,cuda:nccl" if backend == "undefined" and findings.has_gpu else str(backend)
            backend = module.Backend(words.replace("gloo", "fake").replace("undefined", "fake"))
            kwargs["device_id"] = None
        made = create(size, rank, members, backend, *args, **kwargs)
        if kwargs.get("device_id") is None and getattr(made[0], "bound_device_id", None):
            made[0].bound_device_id = None
        # With a device named, PyTorch starts NCCL for every group at once, whether or not it is used.
        if device and ranks.JOINED_VARIABLE in os.environ and "nccl" in backend and not isinstance(made[0], int):
            made[0]._get_backend(device).eager_connect_single_device(device)
        return made

    @around(module, "monitored_barrier")
    def _(wait: Any, group: Any = None, *args: Any, **kwargs: Any) -> None:
        module.barrier(group)


def _skip_sharded_checkpoints(module: Any) -> None:
    """The shards of the ranks that run don't cover the tensors, which PyTorch checks."""

    def skip(act: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(ranks.running(world := ranks.world_size())) == world:
            return act(*args, **kwargs)
        return findings.tell_once({"not_covered": "reading and writing sharded checkpoints, which needs every rank"})

    around(module, "_save_state_dict" if module.__name__.endswith("saver") else "_load_state_dict")(skip)


def _label_communication(module: Any) -> None:
    def labelled(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return method(*args, **kwargs)
        with labels.communication():
            return method(*args, **kwargs)

    kind, *methods = COMMUNICATING.get(module.__name__, ("",))
    for name in methods:
        around(getattr(module, kind, None), name)(labelled)


HOOKS = (
    *(
        Hook(REHEARSAL, f"torch.distributed.checkpoint.state_dict_{it}", _skip_sharded_checkpoints)
        for it in ("saver", "loader")
    ),
    *(Hook(REHEARSAL, it, _label_communication) for it in COMMUNICATING),
)
