"""Resuming a save that has no seeds, but holds the global generators' state from when PyTorch was imported."""

from __future__ import annotations

import hashlib
import os
import pickle
import random
import shutil
import sys

from ..core import link
from . import seeds, state

# The file that was applied. Each later save needs it too, so that the script's set-up repeats again.
_applied: str | None = None


def restore() -> None:
    """Call it while PyTorch is being imported, before the script can have drawn from it."""
    global _applied
    torch = sys.modules["torch"]
    is_child = link.forked or "--multiprocessing-fork" in sys.orig_argv
    if is_child or not getattr(torch.__spec__, "_initializing", False) or (plan := state.read_plan()) is None:
        return
    who = repr([sys.orig_argv[1:], [os.environ.get(variable) for variable in seeds.RANK_VARIABLES]])
    name = f"memwarden-initial-rng-{hashlib.sha256(ascii(who).encode()).hexdigest()[:16]}.pickle"
    paths = [f"{directory}/{name}" for directory in [plan["resume"], *plan["earlier"]] if directory]
    if _applied := next(filter(os.path.exists, paths), None):
        with open(_applied, "rb") as file:
            saved = pickle.load(file)
        random.setstate(saved["python"])
        torch._C.default_generator.manual_seed(saved["torch"])
        if saved["numpy"]:
            __import__("numpy.random").random.set_state(saved["numpy"])


def pass_on(directory: str) -> None:
    if _applied is not None and os.path.exists(_applied):
        shutil.copy(_applied, directory)
