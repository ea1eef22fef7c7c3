"""Maturin's build hooks, plus the native executable, which maturin won't put in a wheel beside an extension."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

# Maturin wants this folder at every step, and would install a placeholder file kept in it.
SCRIPTS = Path(__file__).parent / "data" / "scripts"
SCRIPTS.mkdir(parents=True, exist_ok=True)
# The tests use `dev`, so that they and `cargo test` share one build.
PROFILE = os.environ.get("MEMWARDEN_BUILD_PROFILE", "release")
os.environ["MATURIN_PEP517_ARGS"] = f"{os.environ.get('MATURIN_PEP517_ARGS', '')} --profile {PROFILE}"


def _stage_executable() -> None:
    command = ["cargo", "build", f"--profile={PROFILE}", "-p", "memwarden", "--message-format=json-render-diagnostics"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    for line in output.splitlines():
        if executable := json.loads(line).get("executable"):
            shutil.copy2(executable, SCRIPTS)


def build_wheel(*args: Any, **kwargs: Any) -> str:
    _stage_executable()
    return str(maturin.build_wheel(*args, **kwargs))


def build_editable(*args: Any, **kwargs: Any) -> str:
    _stage_executable()
    return str(maturin.build_editable(*args, **kwargs))


def build_sdist(*args: Any, **kwargs: Any) -> str:
    for staged in SCRIPTS.iterdir():
        staged.unlink()
    return str(maturin.build_sdist(*args, **kwargs))
