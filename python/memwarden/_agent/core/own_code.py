"""The agent's code objects, which a compiler that takes over Python's frames must be told to leave alone."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType

from .. import PACKAGE

_PREFIX = f"{PACKAGE}."
_action: Callable[[CodeType], object] | None = None
_done: set[str] = set()


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _nested(constant)


def _defined_in(namespace: object, module: str) -> Iterator[CodeType]:
    for member in list(vars(namespace).values()):
        if type(member) is FunctionType and str(member.__globals__.get("__name__")).startswith(_PREFIX):
            yield from _nested(member.__code__)
        elif type(member) is type and member.__module__ == module and member is not namespace:
            yield from _defined_in(member, module)


def for_each(action: Callable[[CodeType], object]) -> None:
    """Applies `action` to each code object now. `catch_up` applies it to modules that load later."""
    global _action
    _action = action
    catch_up()


def catch_up() -> None:
    for name in [it for it in list(sys.modules) if it not in _done and str(it).startswith(_PREFIX)] if _action else ():
        if _action and not getattr(sys.modules[name].__spec__, "_initializing", False):
            _done.add(name)
            for code in _defined_in(sys.modules[name], name):
                _action(code)
