"""Devices on real NVIDIA hardware. `check.py` runs these, and they want an idle GPU."""

import json
import shutil
import subprocess
import sys

import kinds
import pytest

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
PYTHON = [sys.executable]
MIB = 2**20


def output(command):
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("name", kinds.FAILING)
def test_each_kind_is_named(watched, name):
    kinds.check_failing(watched, PYTHON, name)


@pytest.mark.parametrize("name", kinds.HEALTHY)
def test_healthy_jobs_raise_no_alarm(watched, name):
    kinds.check_healthy(watched, PYTHON, name)


def test_readings_agree_with_nvidia_smi(script):
    job = "import torch; print(torch.cuda.get_device_properties(0).uuid)"
    query = ["--query-gpu=memory.total,memory.free", "--format=csv,noheader,nounits"]
    query.append(f"--id=GPU-{output(script(job)).strip()}")
    with kinds.neighbour(PYTHON):
        total, free = (int(figure) * MIB for figure in output(["nvidia-smi", *query]).split(","))
        python = eval(output(script("import memwarden; print(memwarden.get_vram_usage()[0])")))
        pools = json.loads(output(["memwarden", "status", "--json"]))["pools"]
    status = next(pool for pool in pools if pool["name"] == "cuda:0")
    print(f"used, total: nvidia-smi {total - free}, {total}; memwarden {python['used']}, {python['total']}")
    for ours in ((python["used"], python["total"]), (status["used_bytes"], status["limit_bytes"])):
        assert ours == pytest.approx((total - free, total), rel=0.01)


def test_watching_opens_no_context(watched, script):
    job = """
        import torch, memwarden
        def everything():
            memwarden.get_vram_usage(), memwarden.print_device_mem_info(), memwarden.peak_device_memory()
            memwarden.reset_peak_device_memory(), memwarden.empty_cache()
            with memwarden.Guard(empty_cache_steps=1, reset_peaks=True) as guard:
                guard.step()
        everything()
        assert not torch.cuda.is_initialized()
        torch.cuda.init()
        everything()
        assert not any(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
    """
    assert watched(script(job)).returncode == 0


def test_the_default_bandwidth_call_is_quick_repeats_and_releases_all(script):
    job = """
        import json, time, torch, memwarden
        torch.ones(1, device="cuda"), torch.cuda.empty_cache()
        calls, cold = [], []
        for _ in range(7):
            began = time.perf_counter()
            calls.append([*memwarden.profile_transfer_bandwidth(), time.perf_counter() - began])
        assert torch.cuda.memory_reserved() == 0
        for _ in range(7):
            time.sleep(1)
            host = torch.empty(16 << 20, dtype=torch.uint8, pin_memory=True)
            began = time.perf_counter()
            host.cuda(), torch.cuda.synchronize()
            cold.append(1 / 64 / (time.perf_counter() - began))
        print(json.dumps([*zip(*calls), cold]))
    """
    down, up, seconds, cold = json.loads(output(script(job)))
    spreads = [max(abs(rate / sorted(rates)[3] - 1) for rate in rates) for rates in (down, up, cold)]
    for label, rates, spread in zip(("to host", "to device", "one cold copy"), (down, up, cold), spreads, strict=True):
        print(f"{label}: {sorted(rates)[3]:.2f} GiB/s, all within {spread:.1%}")
    print(f"slowest call: {max(seconds):.3f} s")
    assert max(seconds) < 0.5 and max(spreads[:2]) < 0.02


def test_the_bandwidth_command():
    print(output(["memwarden", "bandwidth"]))
    report = json.loads(output(["memwarden", "bandwidth", "--json", "--largest", "64M"]))
    assert (report["device"], len(report["curves"])) == ("cuda:0", 5)


def test_step_time(watched):
    with_it, without = map(float, watched([*PYTHON, kinds.JOBS, "step_time"]).stdout.splitlines()[-1].split())
    print(f"step: {without * 1e3:.3f} ms bare, {with_it / without - 1:+.3%} watched")
    assert with_it / without < 1.001
