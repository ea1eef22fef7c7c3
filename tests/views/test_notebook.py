"""`%load_ext memwarden`, in a real kernel."""

import json
import os

import pytest
from recordings import memwarden

manager = pytest.importorskip("jupyter_client.manager")

LEAK = """\
import time
kept = []
for _ in range(110):
    kept.append(b"x" * (2 << 20))
    time.sleep(0.06)
"""
DEFINE = """\
import time
history = {"frames": []}
def record():
    history["frames"].append(b"x" * (2 << 20))
"""
# It never lets go of the GIL.
UNTIL_KILLED = """\
while True:
    record()
    until = time.monotonic() + 0.08
    while time.monotonic() < until:
        pass
"""


@pytest.fixture
def notebook(tmp_path):
    """`notebook(before, **variables)` starts a kernel, and gives it and a function that runs a cell."""
    started = []

    def start(before=(), **variables):
        # Seeing pytest's variable, a kernel would leave its descriptors alone, unlike a user's.
        environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        kernel = manager.KernelManager()
        kernel.kernel_spec.argv[:0] = before
        kernel.start_kernel(env=environment | {"IPYTHONDIR": str(tmp_path), **variables}, cwd=tmp_path)
        client = kernel.client()
        started.append((kernel, client))
        client.start_channels()
        client.wait_for_ready(timeout=120)

        def cell(code):
            heard = []
            client.execute_interactive(code, output_hook=lambda message: heard.append(message["content"]), timeout=120)
            text = "".join(it.get("text", "") for it in heard)
            return text, next((it["data"] for it in heard if "data" in it), None)

        return client, cell

    yield start
    for kernel, client in started:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_forecast_in_the_cell_and_the_report_inline(notebook):
    _, cell = notebook(MEMWARDEN_LIMIT="330M")
    assert "watching this kernel" in cell("%load_ext memwarden")[0]
    assert "memwarden: warning[forecast]: host memory may run out" in cell(LEAK)[0]
    shown = cell("%memwarden")[1]
    assert shown["text/plain"].startswith("the job is still running")
    assert shown["text/html"].startswith("<iframe") and "may run out" in shown["text/html"]
    assert "UsageError: cannot read nowhere" in cell("%memwarden nowhere")[0]
    assert "may run out" in memwarden("report").stdout
    assert "watching this kernel" in cell("%reload_ext memwarden")[0]


@pytest.mark.slow
def test_a_leak_gets_its_holder_and_its_cell_and_a_verdict_after_the_kernel_dies(notebook, capped, until):
    client, cell = notebook(capped("400M"))
    cell(DEFINE), cell("%load_ext memwarden")
    client.execute(UNTIL_KILLED)

    def ended():
        report = json.loads(memwarden("report", "--json").stdout or "{}")
        return report.get("outcome") not in (None, "running") and report

    report = until(ended)
    cause = report["causes"][0]
    assert (report["outcome"], cause["holder"]) == ("oom_killed", "history['frames']")
    assert (cause["file"], cause["line"], cause["source"][:24]) == ("Cell In[1]", 4, 'history["frames"].append')
