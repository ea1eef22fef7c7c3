"""Filling tensors that can't be read into, such as those on a GPU, through a ring of reused buffers."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from memwarden._native import Filler
from memwarden._weights.frameworks import Framework

# This alignment suits every dtype, and a device's copy engine.
_ALIGNMENT = 256
# The device has the next copy queued while this thread waits for the one before.
_COPIES_IN_FLIGHT = 2


@dataclass
class _Buffer:
    memory: Any
    used: int = 0
    spans: list[tuple[int, int, str, int, int]] = field(default_factory=list)
    copies: list[tuple[Any, Any]] = field(default_factory=list)
    ticket: int = 0
    events: list[Any] = field(default_factory=list)


class Staging:
    """While one buffer is copied from, the others are being read into."""

    def __init__(self, filler: Filler, library: Framework, pinned: bool) -> None:
        self._filler, self._library, self._pinned = filler, library, pinned
        self._count, self._size = filler.stages()
        self._all: list[_Buffer] = []
        self._open: _Buffer | None = None
        self._reading: deque[_Buffer] = deque()
        self._copying: deque[_Buffer] = deque()

    @property
    def nbytes(self) -> int:
        return len(self._all) * self._size

    def add(self, number: int, code: str, tensor: Any) -> None:
        """Fills `tensor` from the checkpoint's tensor of that number, which is read as the dtype `code`."""
        dtype = self._library.dtypes[code]
        first = 0
        for piece in _pieces(tensor, self._size // dtype.itemsize):
            length = piece.numel() * dtype.itemsize
            if self._open and self._open.used + length > self._size:
                self._send()
            buffer = self._open = self._open or self._spare()
            source = buffer.memory[buffer.used : buffer.used + length]
            buffer.spans.append((number, first, code, source.data_ptr(), length))
            buffer.copies.append((piece, source.view(dtype).view(piece.shape)))
            buffer.used += length + -length % _ALIGNMENT
            first += piece.numel() * (2 if code == "F4" else 1)

    def finish(self) -> None:
        self._send()
        while self._reading:
            self._copy_oldest()
        while self._copying:
            self._reclaim()

    def _send(self) -> None:
        if buffer := self._open:
            buffer.ticket = self._filler.start(buffer.spans, buffer.memory)
            self._reading.append(buffer)
            self._open = None

    def _spare(self) -> _Buffer:
        if len(self._all) < self._count:
            torch = self._library.module
            if self._pinned:
                memory = torch.empty(self._size, dtype=torch.uint8, device="cpu", pin_memory=True)
            else:
                memory = self._library.wrap(self._filler.allocate(self._size), torch.uint8, (self._size,))
            self._all.append(_Buffer(memory))
            return self._all[-1]
        while len(self._copying) < _COPIES_IN_FLIGHT:
            self._copy_oldest()
        return self._reclaim()

    def _copy_oldest(self) -> None:
        buffer = self._reading.popleft()
        self._filler.wait(buffer.ticket)
        for piece, source in buffer.copies:
            piece.copy_(source, non_blocking=piece.is_cuda)
        for device in {piece.device for piece, _ in buffer.copies if piece.is_cuda}:
            buffer.events.append(self._library.module.cuda.current_stream(device).record_event())
        self._copying.append(buffer)

    def _reclaim(self) -> _Buffer:
        buffer = self._copying.popleft()
        for event in buffer.events:
            event.synchronize()
        buffer.used, buffer.spans, buffer.copies, buffer.events = 0, [], [], []
        return buffer


def _pieces(tensor: Any, limit: int) -> Iterator[Any]:
    """Views of at most `limit` elements that cover `tensor` in the order in which a file stores it."""
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    row = tensor.numel() // len(tensor)
    if row <= limit:
        for start in range(0, len(tensor), limit // row):
            yield tensor[start : start + limit // row]
    else:
        for index in range(len(tensor)):
            yield from _pieces(tensor[index], limit)
