"""Runs every GPU check: python tests/gpu/check.py WHEELS [PYTEST OPTIONS]

WHEELS is a folder that holds memwarden's wheel, and those of any test tools that this Python lacks:

    pip wheel --wheel-dir dist . pytest pytest-timeout safetensors

They are unpacked into a temporary folder, so it needs PyTorch, but no compiler, network or pip.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from importlib.metadata import distributions
from pathlib import Path


def unpack(wheels, site):
    installed = {(package.name or "").lower().replace("-", "_") for package in distributions()}
    own = sorted(wheels.glob("memwarden-*.whl"), key=os.path.getmtime)[-1:]
    if not own:
        sys.exit(f"no memwarden wheel in {wheels}\n\n{__doc__}")
    for wheel in [
        *own,
        *(it for it in wheels.glob("*.whl") if it.name.split("-")[0].lower() not in installed | {"memwarden"}),
    ]:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    executable = next(site.glob("memwarden-*.data/scripts/memwarden"))
    executable.chmod(0o755)
    # `memwarden bandwidth` runs the Python that is beside it.
    python = executable.with_name("python")
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    return executable.parent


def main(wheels=None, *options):
    if wheels is None:
        sys.exit(__doc__)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as site:
        programs = unpack(Path(wheels), Path(site))
        environment = {**os.environ, "PYTHONPATH": site, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}

        def run(*words):
            return subprocess.run(words, env=environment).returncode

        if run(str(programs / "memwarden"), "status") or run(sys.executable, "-c", "import memwarden, pytest, torch"):
            sys.exit("the wheels don't run on this machine, or one is missing")
        probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
        if not shutil.which("nvidia-smi") or run(sys.executable, "-c", probe):
            sys.exit("no NVIDIA GPU that PyTorch can use: nothing was checked")
        status = run(
            sys.executable, "-m", "pytest", "-rA", "-p", "no:cacheprovider", str(Path(__file__).parent), *options
        )
    print(f"took {time.monotonic() - began:.0f} s")
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
