"""Caching the bytecode of installed libraries from one rehearsal to the next.

Some installers compile nothing, and what a rehearsal writes among the libraries vanishes. Each one would then compile
PyTorch anew, which takes several times as long as importing it.
"""

from __future__ import annotations

import _frozen_importlib_external
import _imp
import os
from typing import Any

from ..core.patching import around
from . import findings


def start() -> None:
    @around(_frozen_importlib_external, "cache_from_source")
    def _(usual_place: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        usual = usual_place(source, *args, **kwargs)
        if type(source) is not str or "-packages/" not in source or os.path.exists(usual):
            return usual
        # Python itself checks that the cached file matches its source. The cache evicts whole directories.
        packages, _, rest = usual.partition("-packages/")
        return f"{findings.cache}/bytecode/{_imp.source_hash(0, os.fsencode(packages)).hex()}-packages/{rest}"
