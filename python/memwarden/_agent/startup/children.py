"""Passing the agent on to the Pythons that this one starts, where memwarden is not installed.

Each child gets the agent in its own PYTHONPATH, and removes it again. The environment of the job, and of any other
program, is unchanged.
"""

from __future__ import annotations

import _posixsubprocess
import os

from .. import DIRECTORY
from ..core import link, stdlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Environment = dict[bytes, bytes]

AGENT = os.fsencode(os.path.dirname(DIRECTORY))


def _inherited() -> Environment:
    """What a child would get. `os.environ` lacks what `putenv` or a native library has set."""
    try:
        native = stdlib.load_privately("_ctypes")
    except ImportError:
        return dict(os.environb)
    text = type(native._SimpleCData)("Text", (native._SimpleCData,), {"_type_": "z"})
    array = type(native._Pointer)("Array", (native._Pointer,), {"_type_": text})
    entries = iter(array.from_address(native.dlsym(native.dlopen(None), "environ")))
    return _parse(iter(entries.__next__, None))


def _parse(entries: Any) -> Environment:
    return dict(entry.split(b"=", 1) for entry in entries if b"=" in entry)


def _reads_environment(arguments: list[bytes]) -> bool:
    """With -E, -I or -S no agent starts, and so none would restore the variable."""
    words = iter(arguments)
    for word in words:
        letter = next((letter for letter in word[1:] if letter in b"EIScmWX"), 0)
        if not word.startswith(b"-") or letter in b"cm":
            break
        if letter in b"EIS":
            return False
        if letter == word[-1]:
            next(words, None)
    return True


def _with_agent(program: Any, arguments: Any, environment: Any) -> Environment | None:
    """The child's environment with the agent, or None to leave it alone. A bad argument is left for the real call."""
    try:
        is_python = os.path.basename(os.fsencode(program)).startswith(b"python")
        if not (is_python and _reads_environment([os.fsencode(word) for word in arguments[1:]])):
            return None
        if environment is None:
            variables = _inherited()
        elif type(environment) is list:
            variables = _parse(environment)
        else:
            variables = {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
    except Exception as error:
        link.reraise_if_jobs(error)
        return None
    if variables.get(b"MEMWARDEN_AGENT") != AGENT:
        return None
    theirs = variables.get(b"PYTHONPATH")
    return {**variables, b"PYTHONPATH": AGENT if theirs is None else b":".join([AGENT, theirs or AGENT])}


def _wrap_fork_exec(original: Callable[..., int]) -> Callable[..., int]:
    """`subprocess` and `multiprocessing` call it, with the arguments first, then the programs to try."""
    environment_at = 5

    def fork_exec(*args: Any) -> int:
        # A `preexec_fn` may set variables of its own, which a list made here would lose.
        if len(args) > environment_at and type(args[1]) in (list, tuple) and args[1] and not any(map(callable, args)):
            variables = _with_agent(args[1][0], args[0], args[environment_at])
            if variables:
                args = (*args[:environment_at], list(map(b"=".join, variables.items())), *args[environment_at + 1 :])
        return original(*args)

    return fork_exec


def install() -> None:
    plain_execv, plain_execve, plain_spawn = os.execv, os.execve, os.posix_spawn

    def execv(path: Any, argv: Any, /) -> None:
        variables = _with_agent(path, argv, None)
        plain_execve(path, argv, variables) if variables else plain_execv(path, argv)

    def execve(path: Any, argv: Any, env: Any) -> None:
        plain_execve(path, argv, _with_agent(path, argv, env) or env)

    def posix_spawn(path: Any, argv: Any, env: Any, /, **options: Any) -> int:
        return plain_spawn(path, argv, _with_agent(path, argv, env) or env, **options)

    os.supports_fd.update([execve] * (plain_execve in os.supports_fd))
    vars(os).update(execv=execv, execve=execve, posix_spawn=posix_spawn)
    vars(_posixsubprocess).update(fork_exec=_wrap_fork_exec(_posixsubprocess.fork_exec))
