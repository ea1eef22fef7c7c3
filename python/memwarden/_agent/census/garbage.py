"""Finding unreachable cycles without collecting them.

The search looks at the newest objects. One of them is garbage if no reference from outside that set leads to it. Older
objects count as outside, so a live object is never taken for garbage.
"""

from __future__ import annotations

import gc
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from itertools import chain
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..core import link
from ..core.listing import tracked_objects
from . import roots
from .budget import Budget, BudgetExceeded
from .names import MAX_CLASS_CHARACTERS, MAX_DEPTH, Name, class_name
from .shapes import mro_of, namespace_of
from .walk import Walk

if TYPE_CHECKING:
    from ..core.protocol import Group

# Objects examined in each generation: enough to hold whole cycles, within a small part of the budget.
NEWEST_OF_EACH_GENERATION = 8000
# A probe examines this many neighbouring objects. A cycle's objects are made together, so it holds whole cycles.
PROBE = 2000
# Any program leaves a little garbage, so a probe that finds no more than this (2%) counts as clean.
MAX_STRAYS_IN_PROBE = PROBE // 50
# Each probe lies this many times further back than the last.
PROBE_SPACING = 1.6
# The search for the oldest garbage stops within an eighth, which is close enough for an estimate.
BISECTION_PARTS = 8
# Listing a longer collection's items would take too much memory.
MAX_FOLLOWED = 5000
# The most tuples that are added to a sample. It equals the sample's size in objects of other kinds.
MAX_TUPLES = NEWEST_OF_EACH_GENERATION
# The share of the memory budget that listing may take. The walk needs the rest.
LISTING_SHARE = 0.75
# The share of the time that is kept for the user's variables, which come after this search and matter more.
RESERVED_TIME_SHARE = 0.3
# Memory blocks outnumber the collector's objects about three to one; two errs on the safe side.
BLOCKS_PER_OBJECT = 2
# Objects here are cheaper to examine than in the walk, so the budget is checked less often.
CHECK_EVERY = 512
# Garbage is already a sample, so each of its collections gets a small one.
ITEM_SAMPLE = 16
# What listing one object costs: a pointer, or after a fork its share of a copied page.
LISTING_BYTES, FORKED_LISTING_BYTES = 9, 200
# A walk knows the sizes of these libraries' objects.
SIZED = ("torch", "numpy", "pandas", "pyarrow", "PIL")
_COLLECTIONS = frozenset(map(id, (dict, list, tuple, set, frozenset, deque, OrderedDict, defaultdict)))


def can_list_all(budget: Budget) -> bool:
    needed = sys.getallocatedblocks() * LISTING_BYTES // BLOCKS_PER_OBJECT
    return not link.forked and needed < budget.bytes_left() * LISTING_SHARE


def find(budget: Budget, collecting: bool) -> list[tuple[Any, float]] | None:
    """Returns sampled unreachable objects, each with the number that it stands for, or None if that costs too much."""
    room = int(budget.bytes_left() * LISTING_SHARE)
    if gc.get_count()[0] * (FORKED_LISTING_BYTES if link.forked else LISTING_BYTES) > room:
        link.log("garbage was not counted: listing the youngest objects would exceed the memory budget")
        return None
    old_fit = can_list_all(budget)
    objects: list[Any] = [object()]
    weights = [1.0]
    seen_tuples: set[int] = set()
    budget.reserved = RESERVED_TIME_SHARE
    try:
        for generation in range(3 if old_fit else 1 if link.forked else 2):
            chosen, weight = _sample(tracked_objects(generation), generation, budget)
            chosen = [item for item in chosen if item is not None]
            chosen += _tuples_below(chosen, seen_tuples)
            objects += chosen
            weights += [weight] * len(chosen)
            del chosen
            budget.check()
        found = [(objects[index], weights[index]) for index in _unreachable(objects, budget)]
        # Little garbage among young objects says nothing about old ones, unless the collector is off and none has aged.
        if old_fit or not collecting or len(found) > PROBE:
            return found
        link.log("garbage was not counted: few young objects are garbage, and the old ones are too many to list")
        return None
    except BudgetExceeded as limit:
        link.log(f"garbage was not counted: the search took too much of {limit}")
        return None
    finally:
        budget.reserved = 0.0
        # This list is young enough to appear in its own listing, which would make a cycle.
        objects.clear()


def _sample(listed: list[Any], generation: int, budget: Budget) -> tuple[list[Any], float]:
    """Samples a generation's newest objects. If garbage goes further back, the sample is spread over that range."""
    # With the collector off, the youngest generation holds everything that was made since the last collection.
    extent = len(listed) if generation == 0 else _extent_of_garbage(listed, budget)
    if extent <= NEWEST_OF_EACH_GENERATION:
        return listed[-NEWEST_OF_EACH_GENERATION:], 1.0
    runs = NEWEST_OF_EACH_GENERATION // PROBE
    starts = [len(listed) - PROBE - (extent - PROBE) * run // (runs - 1) for run in range(runs)]
    return [item for start in starts for item in listed[start : start + PROBE]], extent / (runs * PROBE)


def _extent_of_garbage(listed: list[Any], budget: Budget) -> int:
    """Finds how far back from a generation's end there is garbage, by widening probes and then by bisection."""

    def has_garbage(back: int) -> bool:
        start = len(listed) - back
        # The first object must have as many references as the others: one from a list here, and one from the probe.
        holder = [object(), *_tuples_below(listed[start : start + PROBE], set())]
        return len(_unreachable(holder + listed[start : start + PROBE], budget)) > MAX_STRAYS_IN_PROBE

    # Live objects, such as recent items or an import's objects, lie between the garbage, so probing goes to the end.
    low, back = 0, PROBE
    while back <= len(listed):
        low = back if has_garbage(back) else low
        back = int(back * PROBE_SPACING)
    if low < NEWEST_OF_EACH_GENERATION:
        return 0
    high = min(len(listed), int(low * PROBE_SPACING))
    while high - low > low // BISECTION_PARTS:
        middle = int((low * high) ** 0.5)
        low, high = (middle, high) if has_garbage(middle) else (low, middle)
    return low


def _referents(item: Any) -> list[Any]:
    long = id(type(item)) in _COLLECTIONS and len(item) > MAX_FOLLOWED
    # A module is never garbage, and its C code may list freed objects: asyncio's did, up to Python 3.12.5.
    return [] if long or issubclass(type(item), ModuleType) else gc.get_referents(item)


def _tuples_below(objects: list[Any], seen: set[int]) -> list[Any]:
    """Finds the tuples that `objects` hold, since the listing leaves tuples out.

    A tuple that another object holds is fully built, and may be part of a cycle.
    """
    found: list[Any] = []
    for item in chain(objects, found):
        for target in _referents(item) if len(found) < MAX_TUPLES else ():
            if type(target) is tuple and gc.is_tracked(target) and id(target) not in seen:
                seen.add(id(target))
                found.append(target)
    return found


def _unreachable(objects: list[Any], budget: Budget) -> list[int]:
    """Returns the indices of the unreachable objects.

    Only the list holds the first object, so its reference count shows how many references are ours.
    """
    index_of = {address: index for index, address in enumerate(map(id, objects))}
    counts = list(map(sys.getrefcount, objects))
    ours = counts[0]
    inside = []
    for index, item in enumerate(objects):
        if index % CHECK_EVERY == 0:
            budget.check()
        targets = [index_of[address] for address in map(id, _referents(item)) if address in index_of]
        inside.append(targets)
        for target in targets:
            counts[target] -= 1
    alive = {index for index, count in enumerate(counts) if count != ours}
    frontier = list(alive)
    while frontier:
        for target in inside[frontier.pop()]:
            if target not in alive:
                alive.add(target)
                frontier.append(target)
    return [index for index in range(1, len(objects)) if index not in alive]


def measure(unreachable: list[tuple[Any, float]], walk: Walk) -> Group:
    """Sizes the garbage. Call it after walking the user's variables, so that memory they share is not counted."""
    # A name at the greatest depth gets no children, so everything that the walk reaches is counted in this one.
    name = Name(None, "", None, None)
    name.depth = MAX_DEPTH
    for item, weight in unreachable:
        if walk.is_new(item):
            walk.queue.append([item, name, weight, ITEM_SAMPLE, True])
    walk.leaves_only = True
    walk.run()
    walk.leaves_only = False
    kinds = Counter(id(type(item)) for item, _ in unreachable)
    classes = {id(type(item)): type(item) for item, _ in unreachable}
    commonest = max(kinds, key=lambda kind: (roots.is_user_class(classes[kind]), kinds[kind]), default=None)
    label = "" if commonest is None else class_name(classes[commonest])
    return {"name": label, "count": len(unreachable), "bytes": int(name.bytes)}


def _is_pythons(kind: type) -> bool:
    """Whether a class was written in Python. Such a class has either a `__dict__` for instances or `__slots__`."""
    return "__dict__" in (members := namespace_of(kind)) or "__slots__" in members


def _native_package(kind: type) -> str:
    # A static type has no `__module__` of its own, and `type` works it out from the name.
    try:
        module = "" if any(map(_is_pythons, mro_of(kind))) else type.__dict__["__module__"].__get__(kind)
    except AttributeError:
        return ""
    package = module.partition(".")[0] if type(module) is str else ""
    return "" if package in SIZED or package in sys.stdlib_module_names or package.startswith("_") else package


def native(unreachable: list[tuple[Any, float]]) -> Group | None:
    """The library with the most unreachable objects that are written in C, and whose memory a walk can't size."""
    classes = {id(type(item)): type(item) for item, _ in unreachable}
    packages = {key: _native_package(kind) for key, kind in classes.items()}
    counts: Counter[str] = Counter()
    for item, weight in unreachable:
        counts[packages[id(type(item))]] += round(weight)
    del counts[""]
    for name, count in counts.most_common(1):
        return {"name": name[:MAX_CLASS_CHARACTERS], "count": count}
    return None
