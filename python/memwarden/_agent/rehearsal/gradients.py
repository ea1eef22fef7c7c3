"""The backward pass of a replayed call. It leaves the gradients that the real one left, and computes nothing."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import bill, findings, host_pages, native, progress

# What a node of an autograd graph takes on the host, with its metadata, once its saved tensors are freed.
NODE_BYTES = 640
MAX_NODES = 100_000


class Pass:
    """The backward pass that is under way."""

    depth = count = 0
    retains_graph = False
    # It is `backward`, and not `torch.autograd.grad`.
    accumulates = True


def nodes_between(outputs: list[Any], inputs: list[Any]) -> set[Any]:
    known = {it.grad_fn for it in inputs if it is not None} | {None}
    found: set[Any] = set()
    queue = [it.grad_fn for it in outputs]
    while queue and len(found) < MAX_NODES:
        if (node := queue.pop()) not in found and node not in known:
            found.add(node)
            queue += [it for it, _ in node.next_functions]
    return found


class Gradients:
    """Which of a module's parameters get a gradient from one kind of call."""

    def __init__(self, module: Any) -> None:
        self._module = weakref.ref(module)
        self.is_known = self.are_sparse = False
        # Each parameter is stored as its module and its name, since a reference would keep it alive. If its gradient is
        # a view of a DDP bucket, the bucket and the view's position are stored too.
        self._places: dict[tuple[int, str], tuple[Any, str, Any]] = {}

    def observe(self, *, assume_all: bool = False) -> None:
        """Records which parameters have gradients. Call it after a real backward pass."""
        if (root := self._module()) is None:
            return
        for module in root.modules():
            for name, parameter in module._parameters.items():
                if parameter is not None and parameter.requires_grad and (assume_all or parameter.grad is not None):
                    self._places[id(module), name] = weakref.ref(module), name, _view_of(parameter.grad)
                    self.are_sparse |= parameter.grad is not None and parameter.grad.is_sparse
        self.is_known |= not assume_all

    def create(self) -> None:
        if not self.is_known:
            progress.note_new()
            self.observe(assume_all=True)
        for owner, name, view in reversed(self._places.values()):
            parameter = (module := owner()) is not None and name in module._parameters and module._parameters[name]
            if isinstance(parameter, torch.Tensor) and parameter.grad is None and parameter.requires_grad:
                if view is not None and (bucket := view[0]()) is not None:
                    parameter.grad = parameter.new_empty(0).set_(bucket, *view[1:])
                else:
                    parameter.grad = (torch.empty_like if parameter.is_cuda else torch.zeros_like)(parameter)

    def name_blocks(self) -> None:
        if (module := self._module()) is not None:
            bill.name_blocks("gradients", (it.grad for it in module.parameters() if it.is_leaf))


def _view_of(gradient: Any) -> Any:
    if type(gradient) is not torch.Tensor or gradient.is_sparse:
        return None
    return weakref.ref(gradient.untyped_storage()), gradient.storage_offset(), gradient.shape, gradient.stride()


class Graph:
    """Stands for the graph that the call would have built, and accounts for its memory while that would live."""

    def __init__(self, gradients: Gradients | None, nodes: int) -> None:
        self.gradients, self.hold, self._host_bytes = gradients, 0, nodes * NODE_BYTES
        # The storages of the inputs and the results that the real graph would have saved.
        self.saved: list[Any] = []
        host_pages.count(self._host_bytes)

    def release(self, release: Callable[[int], None] = native.release) -> None:
        self.saved.clear()
        if self.hold:
            release(self.hold)
            self.hold = 0

    def __del__(self, count: Callable[[int], None] = host_pages.count) -> None:
        self.release()
        count(-self._host_bytes)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: Graph, make: Callable[[], list[Any]], *inputs: Any) -> Any:
        context.set_materialize_grads(False)
        context.graph, context.inputs = graph, [(it.shape, it.dtype, it.device) for it in inputs[1:]]
        return tuple(make())

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        graph = context.graph
        for storage in graph.saved:
            native.use(storage.data_ptr())
        if not Pass.retains_graph:
            graph.release()
        if Pass.accumulates and graph.gradients is not None:
            with findings.own_work("replaying a backward pass"):
                graph.gradients.create()

        def make() -> list[Any]:
            return [_blank(shape, dtype=dtype, device=device) for shape, dtype, device in context.inputs]

        # A gradient may itself be differentiated.
        is_recorded = torch.is_grad_enabled() and context.inputs
        return None, None, None, *(with_graph(Graph(graph.gradients, 0), make, []) if is_recorded else make())


def _blank(shape: Any, *, dtype: torch.dtype, device: torch.device) -> Any:
    return (torch.empty if device.type == "cuda" else torch.zeros)(shape, dtype=dtype, device=device)


_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


def with_graph(graph: Graph, make: Callable[[], list[Any]], inputs: list[Any]) -> Any:
    """The tensors that `make` gives, as if they had been computed from the inputs and the parameters."""
    return _Replayed.apply(graph, make, _ANCHOR, *inputs)
