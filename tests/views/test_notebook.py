"""`%load_ext memwarden`, in a real kernel."""

import os

import pytest
from recordings import memwarden

manager = pytest.importorskip("jupyter_client.manager")

# Fills the room, and waits for the watcher to have said so.
FILL = """
import subprocess, time
kept = b"x" * (300 << 20)
while b"alerts" not in subprocess.check_output(["memwarden", "report"]):
    time.sleep(0.1)
time.sleep(0.5)
"""


def test_a_warning_in_the_cell_and_the_report_inline(tmp_path):
    # Seeing pytest's variable, a kernel would leave its descriptors alone, unlike a user's.
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    environment |= {"MEMWARDEN_LIMIT": "330M", "IPYTHONDIR": str(tmp_path)}
    kernel, client = manager.start_new_kernel(env=environment, cwd=tmp_path)

    def cell(code):
        heard = []
        client.execute_interactive(code, output_hook=lambda message: heard.append(message["content"]), timeout=120)
        return "".join(it.get("text", "") for it in heard), next((it["data"] for it in heard if "data" in it), None)

    try:
        assert "watching this kernel" in cell("%load_ext memwarden")[0]
        assert "memwarden: warning[threshold]: host memory reached" in cell(FILL)[0]
        shown = cell("%memwarden")[1]
        assert shown["text/plain"].startswith("the job is still running")
        assert shown["text/html"].startswith("<iframe") and "host memory reached" in shown["text/html"]
        assert "UsageError: cannot read nowhere" in cell("%memwarden nowhere")[0]
        assert "host memory reached" in memwarden("report").stdout
        assert "watching this kernel" in cell("%reload_ext memwarden")[0]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
