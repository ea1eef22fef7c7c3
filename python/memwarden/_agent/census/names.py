"""The tree of names through which objects were first reached."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from . import roots
from .shapes import mro_of, namespace_of

if TYPE_CHECKING:
    from ..core.protocol import Node

# A longer path would be no help to a reader, so what lies below counts in its last name.
MAX_DEPTH = 14
# Smaller holders can't explain a leak.
MIN_BYTES = 16 << 10
# A small variable with this many items is kept too, since its length may be what grows.
MIN_ITEMS = 16
# These keep a census within one datagram.
MAX_REPORTED = 500
MAX_LABEL_CHARACTERS, MAX_SCOPE_CHARACTERS, MAX_CLASS_CHARACTERS = 80, 60, 40
# What libraries call the method that lets go of what an object has gathered, the likeliest first.
RELEASING_METHODS = ("clear_cache", "flush_cache", "reset", "clear", "flush", "close")


class Name:
    __slots__ = ("address", "bytes", "capacity", "depth", "items", "kind", "label", "merged", "more", "parent")

    def __init__(self, parent: Name | None, label: str, value: object, merged: dict[str, Name] | None) -> None:
        self.parent = parent
        self.label = label
        self.kind = type(value)
        self.address = id(value)
        self.depth: int = parent.depth + 1 if parent else 0
        self.bytes = 0.0
        self.items = 0.0
        self.capacity = 0
        # Below a collection, the items' attributes with the same label share one name.
        self.merged = merged
        self.more: dict[str, Any] | None = None

    def add(self, field: str, amount: float) -> None:
        if self.more is None:
            self.more = {}
        self.more[field] = self.more.get(field, 0) + amount


class Names:
    def __init__(self) -> None:
        self.stage = 0
        self.open: list[Name] = []
        self.kept: list[Name] = []
        self.variables: dict[tuple[str, str], Name] = {}

    def root(self, scope: str, label: str, value: object) -> Name:
        """Returns a variable's name. Frames of the same function, in threads or a recursion, share one name."""
        if (name := self.variables.get((scope, label))) is not None:
            name.merged = name.merged or {}
            name.add("other_frames", 1)
            return name
        name = self.variables[scope, label] = Name(None, label, value, None)
        name.more = {"scope": scope}
        self.open.append(name)
        return name

    def below(self, parent: Name, label: str, value: object) -> Name:
        # A linked list is one name, not a thousand.
        if parent.depth >= MAX_DEPTH or (label == parent.label and label[0] == "."):
            return parent
        merged = parent.merged
        if merged is None and label == "[*]":
            merged = parent.merged = {}
        name = merged.get(label) if merged is not None else None
        if name is None:
            name = Name(parent, label, value, None if merged is None else {})
            self.open.append(name)
            if merged is not None:
                merged[label] = name
        return name

    def close(self) -> None:
        """Adds each open name's figures to its parent's, and forgets the small ones."""
        for name in reversed(self.open):
            name.merged = None
            if (parent := name.parent) is not None:
                parent.bytes += name.bytes
                if name.more:
                    for field, amount in name.more.items():
                        parent.add(field, amount)
        large = [
            name
            for name in self.open
            if name.bytes >= MIN_BYTES or (name.items >= MIN_ITEMS and not self.stage and name.parent is None)
        ]
        for name in large:
            name.add("stage", self.stage)
        self.kept += large
        self.open, self.variables = [], {}

    def table(self) -> list[Node]:
        self.close()
        # A parent is never smaller than its children, so a stable sort keeps it ahead of them.
        largest = sorted(self.kept, key=lambda name: -name.bytes)[:MAX_REPORTED]
        index = {id(name): number for number, name in enumerate(largest)}
        nodes = [
            {
                "parent": index.get(id(name.parent)),
                "label": name.label[:MAX_LABEL_CHARACTERS],
                "class": class_name(name.kind),
                "address": name.address,
                "bytes": int(name.bytes),
                "items": round(name.items),
                **origin(name),
                **({"capacity": name.capacity} if name.capacity else {}),
                **{
                    field: value[:MAX_SCOPE_CHARACTERS] if field == "scope" else round(value)
                    for field, value in (name.more or {}).items()
                },
            }
            for name in largest
        ]
        return cast("list[Node]", nodes)


def origin(name: Name) -> dict[str, object]:
    """Says whether the object's class, and a variable's scope, belong to the user or to a library."""
    found: dict[str, object] = {}
    if roots.is_user_class(name.kind):
        found["is_users"] = True
    elif package := roots.package_of(name.kind):
        found["package"] = package[:MAX_CLASS_CHARACTERS]
        members = [namespace_of(base) for base in mro_of(name.kind)]
        found["release"] = next((it for it in RELEASING_METHODS if any(it in space for space in members)), "")
    if name.parent is None and roots.is_library_scope((name.more or {}).get("scope", "")):
        found["in_library"] = True
    return found


def class_name(kind: type) -> str:
    """Returns a class's name without `kind.__name__`, which could run a metaclass's code."""
    return str.__str__(type.__dict__["__name__"].__get__(kind))[:MAX_CLASS_CHARACTERS]
