"""`--metrics`, with a real Prometheus. Everything listens on loopback."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from recordings import memwarden

RULES = Path(__file__).parents[2] / "examples" / "prometheus_rules.yml"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="needs prometheus and promtool")


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def figure(url, series):
    found = re.search(rf"^memwarden_{re.escape(series)} (\S+)$", get(url), re.MULTILINE)
    return float(found[1]) if found else 0


@pytest.fixture
def served(background, obedient):
    """A job whose file's name has a quote, a newline, an escape and invalid UTF-8; gives its metrics' URL."""
    job = obedient(os.fsdecode(b'a"}\\\n\x1b[2J\xff.py'))
    process = background("memwarden", "run", "--limit", "200M", "--metrics", "0", "--", *job)
    return re.search(r"http://127\.0\.0\.1:\d+/metrics", process.stderr.readline())[0]


@needs_prometheus
@pytest.mark.slow
def test_prometheus_scrapes_a_run_and_fires_a_rule(served, tmp_path, background, until):
    subprocess.run(["promtool", "check", "rules", RULES], check=True)
    scrape = {"job_name": "train", "static_configs": [{"targets": [urllib.parse.urlsplit(served).netloc]}]}
    intervals = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config = {"global": intervals, "rule_files": [str(RULES)], "scrape_configs": [scrape]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    background("prometheus", *flags, stderr=subprocess.DEVNULL)

    def query(expression):
        with contextlib.suppress(OSError):
            return json.loads(get(f"http://{address}/api/v1/query?query={expression}"))["data"]["result"]

    assert until(lambda: query("memwarden_limit_bytes"))[0]["value"][1] == str(200 << 20)
    assert until(lambda: query("memwarden_process_bytes"))[0]["metric"]["name"] == 'a"}\\\\n\\u{1b}[2J\ufffd.py'
    (tmp_path / "grow").touch()
    text = until(lambda: "time_left" in (text := get(served)) and "cause_info" in text and text)
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    assert set(re.findall(r"memwarden_\w+", RULES.read_text())) <= set(re.findall(r"memwarden_\w+", text))
    until(lambda: any(it["metric"]["alertname"] == "JobWillRunOutOfMemory" for it in query("ALERTS")))


def test_stalled_clients_hold_up_neither_sampling_nor_scrapes(served, tmp_path, until):
    address = urllib.parse.urlsplit(served)
    with contextlib.ExitStack() as stack:
        for request in [b"", b"GET /metr", b"GET /metrics HTTP/1.1\r\n\r\n", b"\xff" * 20_000] * 20:
            stack.enter_context(socket.create_connection((address.hostname, address.port))).sendall(request)
        (tmp_path / "grow").touch()
        assert until(lambda: figure(served, 'used_bytes{pool="host"}') > 25 << 20)
    with pytest.raises(OSError, match="404"):
        get(served + "/else")


def test_a_port_in_use_does_not_stop_the_job_and_a_bad_address_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = memwarden("run", "--metrics", taken.getsockname()[1], "--", "sh", "-c", "sleep 0.5; exit 3")
    assert done.returncode == 3
    assert "cannot serve metrics" in done.stderr
    done = memwarden("run", "--metrics", "99999", "--", "true")
    assert done.returncode == 2 and "PORT or HOST:PORT" in done.stderr
