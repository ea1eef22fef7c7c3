"""A device's census: who holds the tensors that belong to no model or optimizer."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .. import census
from ..core import link
from . import roles

if TYPE_CHECKING:
    from ..core.protocol import Roles

# The host memory that a census may take at a device error. It can be generous, since only the device is full.
MAX_BYTES = 32 << 20


def serve(pool: str, unwound: Iterable[Any] = (), max_bytes: int = MAX_BYTES, *, at_error: bool = False) -> Roles:
    """Sends the census, and returns the bytes in each role."""
    torch, collecting = sys.modules["torch"], gc.isenabled()
    # Our own allocations would set off a collection, which would free the objects that we want to count.
    gc.disable()
    try:
        with torch._C.DisableTorchFunction():
            by_role, known = roles.measure(torch, pool)
        counted, files = census.take(pool, census.QUICK, max_bytes, known, unwound)
    finally:
        if collecting:
            gc.enable()
    link.send({"census": {"census": {**counted, "at_error": at_error}, "files": files, "frames": []}})
    return by_role
