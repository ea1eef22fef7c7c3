"""Listing the collector's objects without disturbing other threads."""

from __future__ import annotations

import gc
from collections import deque
from itertools import chain, compress, count, repeat
from operator import is_, setitem
from typing import Any


def tracked_objects(generation: int | None = None) -> list[Any]:
    """`gc.get_objects`, with None in place of each plain tuple.

    A thread inside `tuple(generator)` gets SystemError if anyone else holds its unfinished tuple. So listing and
    blanking are one call of native iterators, in which no other thread can run.
    """
    box: list[list[Any]] = []
    listing = map(box.append, map(gc.get_objects, [generation]))
    tuples = compress(count(), map(is_, map(type, chain.from_iterable(box)), repeat(tuple)))
    blanking = map(setitem, map(box.__getitem__, repeat(0)), tuples, repeat(None))
    deque(chain(listing, blanking), maxlen=0)
    # The listing includes `box`, so leaving the listing in `box` would make a cycle.
    return box.pop()
