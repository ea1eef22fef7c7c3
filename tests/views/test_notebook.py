"""`%load_ext memwarden`, in a real kernel."""

import os

import pytest
from recordings import memwarden

manager = pytest.importorskip("jupyter_client.manager")

LEAK = """
import time
kept = []
for _ in range(110):
    kept.append(b"x" * (2 << 20))
    time.sleep(0.06)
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
        assert "memwarden: warning[forecast]: host memory may run out" in cell(LEAK)[0]
        shown = cell("%memwarden")[1]
        assert shown["text/plain"].startswith("the job is still running")
        assert shown["text/html"].startswith("<iframe") and "may run out" in shown["text/html"]
        assert "UsageError: cannot read nowhere" in cell("%memwarden nowhere")[0]
        assert "may run out" in memwarden("report").stdout
        assert "watching this kernel" in cell("%reload_ext memwarden")[0]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
