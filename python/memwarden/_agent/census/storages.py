"""Blocks of memory by address, so that views and other wrappers of one block count it once."""

from __future__ import annotations

from typing import Any

from ..core import link
from . import pages
from .names import Name

# One item's graph may save the same tensor a few times. A block with more claims is shared by the sampled items.
MAX_OWN_CLAIMS_IN_GRAPH = 3


def pool_of(tensor: Any, base: Any) -> str:
    device = base.device.__get__(tensor)
    return "host" if device.type == "cpu" else str(device)


class Storages:
    def __init__(self, pool: str) -> None:
        self.pool = pool
        self.counted: set[int] = set()
        self.open: dict[int, list[Any]] = {}
        # If this is a list, each block is added to it, with its name and whether only a graph keeps it.
        self.named: list[tuple[int, Name, bool]] | None = None

    def claim(
        self,
        address: int,
        size: int,
        name: Name,
        weight: float,
        in_graph: bool = False,
        rows: int = 0,
        shown: int | None = None,
    ) -> None:
        """`rows` is the length of an array that may be partly unwritten, and `shown` a view's own size."""
        if address in self.counted or not address or not size:
            return
        if (entry := self.open.get(address)) is None:
            if rows and weight == 1 and (unwritten := pages.unwritten_bytes(address, size)):
                size -= unwritten
                name.add("unfilled_bytes", unwritten)
                # Several arrays under one name, such as a list's items, have no one length.
                name.capacity = rows if name.merged is None else 0
            entry = self.open[address] = [name, size, weight, in_graph, 0, 0]
        entry[4] += 1
        entry[5] += weight * (size if shown is None else shown)

    def claim_tensor(self, tensor: Any, base: Any, name: Name, weight: float, in_graph: bool = False) -> bool:
        """Says whether the tensor is in the pool being counted."""
        if pool_of(tensor, base) != self.pool:
            return False
        try:
            storage = base.untyped_storage(tensor)
            size, shown, rows = storage.nbytes(), base.numel(tensor) * base.element_size(tensor), 0
            # A storage that can't be resized may be a mapped file, whose pages come and go.
            if self.pool == "host" and not in_graph and shown == size >= pages.MIN_BYTES and storage.resizable():
                rows = base.size(tensor)[0]
            self.claim(storage.data_ptr(), size, name, weight, in_graph, rows, shown)
        except RuntimeError as error:
            link.reraise_if_jobs(error)
            # Sparse tensors and wrapper subclasses have no storage of their own.
            return False
        return True

    def settle(self) -> None:
        """Adds each claimed block to the name that reached it first."""
        for name, size, weight, in_graph, claims, shown in self.open.values():
            # A block that many sampled items share is stored once.
            held = size * (weight if claims <= (MAX_OWN_CLAIMS_IN_GRAPH if in_graph else 1) else 1)
            name.bytes += held
            if in_graph:
                name.add("graph_bytes", held)
            elif shown < held:
                name.add("unviewed_bytes", held - shown)
        if self.named is not None:
            self.named += [(address, it[0], it[3]) for address, it in self.open.items()]
        self.counted.update(self.open)
        self.open = {}
