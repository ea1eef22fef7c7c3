"""The small values that ranks send each other: counts, flags, shapes and pickled objects.

They pass through files between the ranks that run, and the last of those stands for the ones that don't. Within a
module's call, a backward pass or an optimizer's step nothing passes, since one rank may replay what another runs.
"""

from __future__ import annotations

import inspect
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from ..core.patching import around
from . import compilers, findings, gradients, groups, modules, optimizers, ranks, values
from .values import TRUE, UNKNOWN

# A larger tensor is taken to be data, and is not passed between ranks. A pickled object's bytes have a higher limit.
MAX_BYTES, MAX_OBJECT_BYTES = 256 << 10, 256 << 20
FIRST_POLL_S, MAX_POLL_S = 0.00005, 0.005
REDUCTIONS: dict[str, Any] = {"MAX": torch.maximum, "MIN": torch.minimum, "PRODUCT": torch.mul}
REDUCTIONS |= {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or}

# A tensor's state, and its values on the host unless they are unknown.
Message = tuple[int, Any]
Fill = Callable[[], None] | None

_counts: Counter[tuple[Any, ...]] = Counter()
_members: dict[Any, tuple[list[int], list[int]]] = {}


class Now:
    # How many collectives are in progress, since some call others.
    depth = 0
    # The receives of a `batch_isend_irecv` call, which are completed after all its sends.
    receives: list[Callable[[], None]] | None = None


def _distributed() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]


class Group:
    def __init__(self, group: Any) -> None:
        distributed = _distributed()
        group = group or distributed._get_default_group()
        if group not in _members:
            everyone, running = distributed.get_process_group_ranks(group), ranks.running(ranks.world_size())
            _members[group] = everyone, [it for it in everyone if it in running]
        (self.everyone, self.running), self.own = _members[group], distributed.get_rank()

    def _path(self, channel: str, source: int, target: int) -> str:
        key = channel, self.everyone[0], self.everyone[-1], len(self.everyone), source, target
        _counts[key] += 1
        return f"{findings.directory}/{'-'.join(map(str, key))}-{_counts[key]}"

    def send(self, value: Any, target: int, channel: str = "collective") -> None:
        path = self._path(channel, self.own, target)
        with open(f"{path}.draft", "wb") as file:
            pickle.dump(value, file)
        os.rename(file.name, path)

    def expect(self, source: int, channel: str = "collective") -> Callable[[], Any]:
        path = self._path(channel, source, self.own)

        def receive() -> Any:
            pause = FIRST_POLL_S
            while not os.path.exists(path):
                findings.sleep(pause := min(2 * pause, MAX_POLL_S))
            with open(path, "rb") as file:
                os.unlink(path)
                return pickle.load(file)

        return receive

    def exchange(self, value: Any) -> list[Any]:
        """What each member sends, in the group's order."""
        peers = [it for it in self.running if it != self.own]
        for peer in peers:
            self.send(value, peer)
        found = {self.own: value} | {peer: self.expect(peer)() for peer in peers}
        return [found.get(it, found[self.running[-1]]) for it in self.everyone]

    def rank_in(self, given: dict[str, Any], name: str) -> Any:
        """Returns the global rank that a call names, either directly (`src`) or within its group (`group_src`)."""
        local = given.get(f"group_{name}")
        return given.get(name) if local is None else self.everyone[local]

    def require(self, *needed: int) -> None:
        if not set(needed) <= set(self.running):
            findings.stop({"needs_ranks": sorted({*ranks.running(ranks.world_size()), *needed})})

    def require_pipeline(self, peer: int) -> None:
        """Every stage of rank 0's pipeline is rehearsed, whichever rank finds that there is one."""
        if peer not in self.running:
            stages = [it for it in self.everyone if (it - self.own) % abs(peer - self.own) == 0]
            kept = findings.plan["ranks"]
            findings.stop({"needs_ranks": sorted({*kept, *(it - (0 if kept else stages[0]) for it in stages)})})


def _is_small(tensor: Any) -> bool:
    limit = MAX_OBJECT_BYTES if tensor.dtype is torch.uint8 and tensor.dim() == 1 else MAX_BYTES
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.nbytes <= limit


def _message(tensor: Any) -> Message:
    known = values.state(tensor)
    return known, None if known == UNKNOWN else values.on_host(tensor).detach().clone()


def _deliver(tensor: Any, message: Message) -> None:
    known, data = message
    if known == UNKNOWN:
        values.forget(tensor)
    elif not tensor.is_cuda:
        tensor.detach().copy_(data.view(tensor.shape))
    elif tensor.numel():
        values.write(tensor.detach(), data.view(tensor.shape), known)


def _combined(messages: list[Message], combine: Callable[[list[Any]], Any]) -> Message:
    known = min((it[0] for it in messages), default=TRUE)
    return known, None if known == UNKNOWN else combine([it[1] for it in messages])


def _reduce(group: Group, given: dict[str, Any]) -> Fill:
    tensor, name = given["tensor"], str(getattr(given.get("op"), "name", given.get("op"))).rpartition(".")[2]
    if not _is_small(tensor):
        return None

    def combine(parts: list[Any]) -> Any:
        total = reduce(REDUCTIONS[name], parts) if name in REDUCTIONS else torch.stack(parts).sum(0)
        return total / len(parts) if name == "AVG" else total

    result = _combined(group.exchange(_message(tensor)), combine)
    return lambda: _deliver(tensor, result)


def _broadcast(group: Group, given: dict[str, Any]) -> Fill:
    tensor, source = given["tensor"], group.rank_in(given, "src")
    if not _is_small(tensor) or (source not in group.running and tensor.is_floating_point()):
        return None
    group.require(source)
    if source != group.own:
        message = group.expect(source)()
        return lambda: _deliver(tensor, message)
    for peer in set(group.running) - {source}:
        group.send(_message(tensor), peer)
    return None


def _gather(group: Group, given: dict[str, Any]) -> Fill:
    own = next(given[it] for it in ("tensor", "input_tensor") if it in given)
    if not _is_small(own):
        return None
    messages, targets = group.exchange(_message(own)), given.get("tensor_list") or given.get("gather_list") or []

    def fill() -> None:
        if (whole := given.get("output_tensor")) is not None:
            _deliver(whole, _combined(messages, lambda parts: torch.cat([it.flatten() for it in parts])))
        for target, message in zip(targets, messages, strict=False):
            if message[1] is None or message[1].numel() == target.numel():
                _deliver(target, message)

    return fill


def _scatter(group: Group, given: dict[str, Any]) -> Fill:
    tensor, source = given["tensor"], group.rank_in(given, "src") or 0
    if not _is_small(tensor):
        return None
    group.require(source)
    parts = dict(zip(group.everyone, given.get("scatter_list") or (), strict=False))
    for peer in set(group.running) - {source} if parts else ():
        group.send(_message(parts[peer]), peer)
    message = _message(parts[source]) if parts else group.expect(source)()
    return lambda: _deliver(tensor, message)


def _all_to_all(group: Group, given: dict[str, Any]) -> Fill:
    output, own = given["output"], given["input"]
    if given.get("input_split_sizes") or not _is_small(own):
        return None
    count, place = len(group.everyone), group.everyone.index(group.own)
    result = _combined(group.exchange(_message(own)), lambda parts: torch.cat([it.chunk(count)[place] for it in parts]))
    return lambda: _deliver(output, result)


def _barrier(group: Group, given: dict[str, Any]) -> Fill:
    group.exchange(None)
    return None


def _send(group: Group, given: dict[str, Any]) -> Fill:
    """Activations are not sent, so that no stage of a pipeline waits for them."""
    tensor, peer = given["tensor"], group.rank_in(given, "dst")
    group.require_pipeline(peer)
    if _is_small(tensor) and not tensor.is_floating_point():
        group.send(_message(tensor), peer, "message")
    return None


def _receive(group: Group, given: dict[str, Any]) -> Fill:
    tensor, peer = given["tensor"], group.rank_in(given, "src")
    if peer is not None:
        group.require_pipeline(peer)
    if peer is None or not _is_small(tensor) or tensor.is_floating_point():
        return lambda: values.forget(tensor)
    receive = group.expect(peer, "message")
    return lambda: _deliver(tensor, receive())


class _Receiving:
    """Stands for the work of an `irecv`."""

    def __init__(self, work: Any, fill: Callable[[], None]) -> None:
        self._work, self._fills = work, [fill]

    def __getattr__(self, name: str) -> Any:
        while self._fills:
            self._fills.pop()()
        return getattr(self._work, name)


EXCHANGES: dict[str, Callable[[Group, dict[str, Any]], Fill]] = {
    **dict.fromkeys(("all_reduce", "reduce"), _reduce),
    **dict.fromkeys(("all_gather", "all_gather_into_tensor", "all_gather_single", "gather"), _gather),
    **dict.fromkeys(("send", "isend"), _send),
    **dict.fromkeys(("recv", "irecv"), _receive),
    "broadcast": _broadcast,
    "scatter": _scatter,
    "all_to_all_single": _all_to_all,
    "barrier": _barrier,
}


def _is_alone(name: str, given: dict[str, Any]) -> bool:
    # An inference engine sets up shared buffers within its first call, and is never replayed.
    if groups.Groups.meet:
        return bool(Now.depth) or any(it.is_floating_point() for it in values.tensors_in(given.values()))
    if not (modules.Now.depth or gradients.Pass.depth or optimizers.Now.depth):
        return bool(Now.depth)
    # An engine is never replayed, and checks in its calls that all ranks agree with the first.
    return (
        bool(Now.depth) or not (modules.Now.has_engine and name == "broadcast") or given["tensor"].is_floating_point()
    )


def _patch(module: Any, name: str) -> None:
    names = list(inspect.signature(getattr(module, name)).parameters)

    @around(module, name)
    @compilers.unless_compiled
    def _(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        if _is_alone(name, given) or ranks.world_size() == 1 or module._rank_not_in_group(given.get("group")):
            return call(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            fill = EXCHANGES[name](Group(given.get("group")), given)
        Now.depth += 1
        try:
            work = call(*args, **kwargs)
        finally:
            Now.depth -= 1
        if fill is not None and name == "irecv":
            if Now.receives is None:
                return _Receiving(work, fill)
            Now.receives.append(fill)
        elif fill is not None:
            with torch._C.DisableTorchFunction():
                fill()
        return work


def all_agree(is_ready: bool) -> bool:
    """For a decision that every rank must take at the same step."""
    return is_ready if ranks.world_size() == 1 else all(Group(None).exchange(is_ready))


def install(module: Any) -> None:
    for name in EXCHANGES.keys() & vars(module).keys():
        _patch(module, name)

    @around(module, "batch_isend_irecv")
    def _(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        receives: list[Callable[[], None]] = []
        Now.receives = receives
        try:
            return call(*args, **kwargs)
        finally:
            Now.receives = None
            for fill in receives:
                fill()
