"""Keeping a rehearsal's hooks out of compiled code. They would change its graphs, and so its memory use."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from ..core.patching import wrapped

_native: Any = torch._C._dynamo.eval_frame
_swap_callback = _native.set_eval_frame


def unless_compiled(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a wrapper for `around`, so that compiled code calls the original function without the wrapper."""

    def guard(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        _swap_callback(callback := _swap_callback(None))
        return wrapper(original, *args, **kwargs) if callback is None else original(*args, **kwargs)

    return guard


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function that must also run within compiled code, so that Dynamo does not trace it."""

    @wraps(function)
    def guard(*args: Any, **kwargs: Any) -> Any:
        callback = _swap_callback(None)
        try:
            return function(*args, **kwargs)
        finally:
            _swap_callback(callback)

    return guard


def hide_from_dynamo(module: Any) -> None:
    skip_code = getattr(module, "skip_code", None) or _native.skip_code
    for function in (unless_compiled(print), untraced(print), wrapped(print, print)):
        skip_code(function.__code__)
