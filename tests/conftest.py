"""Fixtures shared by every test: real kernel limits, and the executable."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

# The executable is installed beside the interpreter that runs the tests.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
NUMBERS = itertools.count()
# With MEMWARDEN_TEST_NO_SKIPS, as in CI, only these may be missing.
MAY_BE_MISSING = re.compile(r"needs (an NVIDIA GPU|a CUDA device|conda)$")


def fail_if_skipped(report):
    """A promise whose test is skipped is not being held."""
    if report.skipped and os.environ.get("MEMWARDEN_TEST_NO_SKIPS") and not MAY_BE_MISSING.search(report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"must not be skipped here: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


@pytest.fixture(autouse=True)
def _private_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def capped():
    """`capped("600M")` gives the words to put before a command to run it under that kernel limit.

    Each limit is a new child of the tests' own cgroup, removed afterwards with whatever still runs in it.
    """
    groups = []

    def make(limit):
        own = re.search(r"^\d+:memory:(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
        if own is None:
            pytest.skip("needs the cgroup v1 memory controller")
        group = Path(f"/sys/fs/cgroup/memory{own[1]}/test-{os.getpid()}-{next(NUMBERS)}")
        try:
            group.mkdir()
        except OSError:
            pytest.skip("needs the right to make a child cgroup")
        groups.append(group)
        (group / "memory.limit_in_bytes").write_text(limit)
        if (with_swap := group / "memory.memsw.limit_in_bytes").exists():
            with_swap.write_text(limit)
        return ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(group)]

    yield make
    for group in groups:
        for _ in range(200):
            for pid in (group / "cgroup.procs").read_text().split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            with contextlib.suppress(OSError):
                group.rmdir()
                break
            time.sleep(0.05)


@pytest.fixture
def standin(tmp_path_factory, monkeypatch):
    """`standin(count=2)` puts what the test then starts on stand-in GPUs."""
    from standin import variables

    def use(**settings):
        for name, value in variables(tmp_path_factory.mktemp("standin"), **settings).items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return use


@pytest.fixture
def script(tmp_path):
    """`script(source)` writes a Python file and gives the command that runs it."""

    def write(source, name="job.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return [sys.executable, str(tmp_path / name)]

    return write


@contextlib.contextmanager
def kill_put_off(group, log, text):
    """Keeps a cgroup's limit ahead of its job until the log has this text, but to no more than twice the limit."""
    has_ended = threading.Event()

    def keep_ahead():
        first = limit = int((group / "memory.limit_in_bytes").read_text())
        while not has_ended.wait(0.02) and limit < 2 * first and text not in log.read_text(errors="replace"):
            if int(re.search(r"total_rss (\d+)", (group / "memory.stat").read_text())[1]) > 0.95 * limit:
                limit += first // 4
                # The limit with swap may never be the lower one.
                for file in filter(
                    Path.exists, (group / "memory.memsw.limit_in_bytes", group / "memory.limit_in_bytes")
                ):
                    file.write_text(str(limit))

    (thread := threading.Thread(target=keep_ahead)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


@pytest.fixture
def watched(tmp_path, capped):
    """`watched(command, *options, limit="300M")` runs a job; the result's `report` is `report --json`.

    With `awaits`, the kernel's kill waits until memwarden has printed that text, however busy the machine is.
    """

    def run(command, *options, limit=None, awaits=None, **kwargs):
        out, cap = tmp_path / f"recording-{next(NUMBERS)}", capped(limit) if limit else []
        words = [*cap, "memwarden", "run", "--out", str(out), *options, "--", *command]
        waiting = kill_put_off(Path(cap[-1]), Path(f"{out}.err"), awaits) if awaits else contextlib.nullcontext()
        # Files, not pipes: a process that the job leaves behind would hold a pipe open.
        with open(f"{out}.out", "w+") as stdout, open(f"{out}.err", "w+") as stderr, waiting:
            done = subprocess.run(words, cwd=tmp_path, stdout=stdout, stderr=stderr, text=True, **kwargs)
        done.stdout, done.stderr = (Path(f"{out}.{end}").read_text(errors="replace") for end in ("out", "err"))
        done.out = out
        done.report = json.loads(subprocess.check_output(["memwarden", "report", str(out), "--json"]))
        print(done.stderr)
        return done

    return run
