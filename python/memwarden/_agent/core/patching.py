"""Changing a framework's methods and attributes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from operator import getitem
from typing import Any

from . import link

_ABSENT = object()


def wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A function with the original's name, signature and docstring, which calls `wrapper(original, ...)`."""

    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return replacement


def around(owner: object, name: str, *, required: bool = False) -> Callable[[Callable[..., Any]], None]:
    """A decorator that replaces `owner.name` with a wrapper, as in `wrapped`.

    It skips a missing function unless `required`, since some versions of a framework lack it.
    """

    def replace(wrapper: Callable[..., Any]) -> None:
        if required or getattr(owner, name, None) is not None:
            setattr(owner, name, wrapped(getattr(owner, name), wrapper))
        else:
            link.log(f"skipped a hook: this version of the framework has no `{name}` there")

    return replace


def call_before(owner: object, method: str, action: Callable[..., object]) -> None:
    """Runs `action` with a method's positional arguments before each call of it."""
    guarded_action = link.guarded(action)

    @around(owner, method)
    def _(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        guarded_action(*args)
        return original(*args, **kwargs)


class _Replacement:
    """Stands in for a method. A pickle or a deep copy of its owner, as for a spawned worker, gets the original."""

    def __init__(self, function: Callable[..., Any], owner: object, name: str, earlier: object) -> None:
        self.function, self.owner, self.name, self.earlier = function, owner, name, earlier

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # The new owner has no attributes of its own yet, so this finds its class's method.
        return (getattr, (self.owner, self.name, None)) if self.earlier is _ABSENT else (getitem, ([self.earlier], 0))


@contextmanager
def patched(owner: object, **values: object) -> Iterator[None]:
    """Sets an object's own attributes until the block ends."""
    own = vars(owner)
    earlier = {name: own.get(name, _ABSENT) for name in values}
    for name, value in values.items():
        own[name] = _Replacement(value, owner, name, earlier[name]) if callable(value) else value
    try:
        yield
    finally:
        own.update(earlier)
        for name in [name for name, value in earlier.items() if value is _ABSENT]:
            del own[name]
