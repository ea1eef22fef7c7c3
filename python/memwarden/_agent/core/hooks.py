"""What a framework's file declares: its hooks, each with a purpose."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import ModuleType
    from typing import Any

# Classes that wrap an optimizer and keep tensors of their own. Given their instances and the modules' parameters,
# the function pairs each such tensor with its role.
OPTIMIZER_WRAPPERS: dict[type, Callable[[list[Any], list[Any]], Iterable[tuple[str, Any]]]] = {}
# Each is told of an error that ends a process's work, and that a framework will catch and log.
FAILURE_REPORTERS: list[Callable[[BaseException], object]] = []


class Purpose:
    """What a hook is for. It is not an `Enum`, since importing `enum` would slow every interpreter's start."""

    def __init__(self, name: str) -> None:
        self.name = name


# Counting the steps of optimizers and trainers.
STEPS = Purpose("steps")
# Serving the watcher's requests, and reporting device memory and device OOM errors.
EVIDENCE = Purpose("evidence")
# Saving and resuming.
RESCUE = Purpose("rescue")
# `memwarden fit`. These hooks may change what the job does.
REHEARSAL = Purpose("rehearsal")


class Hook:
    """`install` is called once, with the job's `module`, when that is imported and `purpose` is enabled.

    The call normally comes at the next import. With `at_once`, and always in a rehearsal, it comes before the importing
    code continues.
    """

    def __init__(
        self, purpose: Purpose, module: str, install: Callable[[ModuleType], None], *, at_once: bool = False
    ) -> None:
        self.purpose, self.module, self.install, self.at_once = purpose, module, install, at_once


def reporting_failure(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Reports a method's error, as a wrapper for `around`.

    An inference engine's processes catch and log their errors, so those never reach the top level.
    """
    try:
        return method(*args, **kwargs)
    except Exception as error:
        for report in FAILURE_REPORTERS:
            report(error)
        raise
