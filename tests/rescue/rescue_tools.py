"""Helpers for rescue's tests."""

import json
import random
import subprocess
import sys
from pathlib import Path

JOBS = Path(__file__).parent / "jobs"
EXAMPLES = Path(__file__).parents[2] / "examples"


def job(name, *arguments):
    words = [json.dumps(word) if isinstance(word, dict) else str(word) for word in arguments]
    return [sys.executable, str(JOBS / f"{name}.py"), *words]


def rescue(folder, command, *options, before=(), **kwargs):
    """Runs a job in `folder`, in a process group of its own, always with the same `--out`."""
    folder.mkdir(exist_ok=True)
    words = [*before, "memwarden", "run", "--rescue", "--out", "out", *options, "--", *command]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, start_new_session=True, **kwargs)
    print(done.stderr)
    done.report = report(folder / "out")
    return done


def report(out):
    return json.loads(subprocess.check_output(["memwarden", "report", str(out), "--json"]))


def entries(summary, kind):
    return [entry for entry in summary.get("rescue", []) if entry["kind"] == kind]


def unbroken_log(steps):
    """What `loop.py` logs if it never stops."""
    draws, total, lines = random.Random(0), 0.0, []
    for step in range(1, steps + 1):
        total += draws.random()
        lines.append(f"{step} {total}\n")
    return "".join(lines)
