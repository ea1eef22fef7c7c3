"""Models on the Hub are rehearsed without their weights. The Hub's side is a local server, but in the last test."""

import hashlib
import http.server
import io
import os
import re
import subprocess
import threading

import pytest
import safetensors.torch
import torch

COMMIT = "0" * 40
LOADS = """
    import sys, huggingface_hub, safetensors.torch, torch
    for name in sys.argv[1:]:
        path = huggingface_hub.hf_hub_download("some/model", name)
        tensors = torch.load(path) if name.endswith(".bin") else safetensors.torch.load_file(path)
        weight = tensors["weight"]
        print("loaded", list(weight.shape), weight[-9].sum().item(), tensors["positions"].tolist())
"""
SHARDS = [f"model-0000{it}-of-00002.safetensors" for it in (1, 2)]


def checkpoint(name):
    tensors = {"weight": torch.ones(4096, 2048), "positions": torch.arange(3) + (name == SHARDS[1])}
    torch.save(tensors, file := io.BytesIO())
    return file.getvalue() if name.endswith(".bin") else safetensors.torch.save(tensors)


class Hub(http.server.ThreadingHTTPServer):
    has_ranges, fails_after, sent_bytes = True, None, 0


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.headers["Authorization"] != "Bearer the-users-token":
            self.send_error(401)
            return b""
        contents = self.server.files.get(self.path.rpartition("/")[2])
        if contents is None:
            self.send_error(404)
            return b""
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "") if self.server.has_ranges else None
        body = contents[int(asked[1]) : int(asked[2]) + 1] if asked else contents
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(contents[:999] + contents[-999:]).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()[: self.server.fails_after]
        self.server.sent_bytes += len(body)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, downloads):
    with Hub(("127.0.0.1", 0), Handler) as server:
        server.files = {name: checkpoint(name) for name in (*SHARDS, "pytorch_model.bin")}
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_TOKEN", "the-users-token")
        monkeypatch.delenv("HF_HUB_OFFLINE")
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_gated_models_shards_cost_their_headers_once_and_a_real_run_gets_the_weights(fit, script, hub):
    job = [*script(LOADS), *hub.files]
    made_up = "".join(f"loaded [4096, 2048] 0.0 {it}\n" for it in ([0, 1, 2], [1, 2, 3], [0, 1, 2]))
    assert made_up in fit(job, gpu=None).output
    assert 0 < hub.sent_bytes < 0.01 * sum(map(len, hub.files.values()))
    hub.sent_bytes = 0
    assert made_up in fit(job, gpu=None).output and hub.sent_bytes == 0
    assert subprocess.check_output(job, text=True) == made_up.replace(" 0.0 ", " 2048.0 ")


@pytest.mark.slow
def test_an_error_half_way_keeps_nothing_and_a_server_without_ranges_sends_the_whole(fit, script, hub):
    job, hub.fails_after = [*script(LOADS), SHARDS[0]], 100
    assert "it needs a download that this machine could not make" in fit(job, gpu=None)["reason"]
    hub.fails_after, hub.has_ranges = None, False
    assert "loaded [4096, 2048] 2048.0 [0, 1, 2]" in fit(job, gpu=None).output


def test_with_no_hub_the_script_is_not_blamed(fit, script):
    assert (
        "it needs a download that this machine could not make" in fit([*script(LOADS), SHARDS[0]], gpu=None)["reason"]
    )


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("MEMWARDEN_TEST_DOWNLOADS"), reason="needs MEMWARDEN_TEST_DOWNLOADS=1")
def test_a_real_model_has_the_same_peak_without_its_weights(fit, script, monkeypatch, tmp_path, downloads):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    model = os.environ.get("MEMWARDEN_TEST_MODEL", "google-t5/t5-small")
    job = script(f"""
        import torch, transformers
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained({model!r}).cuda()
        tokens = torch.ones(4, 256, dtype=torch.long, device="cuda")
        model(input_ids=tokens, labels=tokens).loss.backward()
    """)
    without = fit(job)
    fetched = sum(it.stat().st_blocks * 512 for it in downloads.iterdir())
    assert not (tmp_path / "huggingface").exists()
    weights = subprocess.check_output(["hf", "download", "--quiet", model, "model.safetensors"], text=True).strip()
    assert fetched < 0.01 * os.path.getsize(weights)
    assert any("not downloaded" in it for it in without["assumed"])
    real = fit(job)
    assert real.device["need_bytes"] == without.device["need_bytes"] and real["verdict"] == "fits"
    assert real.device["peak_allocated_bytes"] == without.device["peak_allocated_bytes"]
    assert not any("not downloaded" in it for it in real["assumed"])
