"""Devices as pools of `run`: seen from outside, and with ranks that number them differently."""

import os
import subprocess
from pathlib import Path

import pytest

GIB = 2**30
HOLD = """
    import os, pathlib, time
    def hold(board, gibibytes):
        folder, count = pathlib.Path(os.environ["NVML_STANDIN"], board), int(gibibytes * 2**30)
        for name, text in {"processes": f"{os.getpid()} {count}", "memory": f"{80 << 30} 0 {count}"}.items():
            (folder / "draft").write_text(text)
            (folder / "draft").replace(folder / name)
"""


def devices(report):
    return {pool["name"]: pool["peak_bytes"] / GIB for pool in report["pools"] if ":" in pool["name"]}


def test_a_framework_that_takes_its_device_is_quiet_and_other_devices_are_not_pools(driver, watched, script):
    driver.add(80, used=79)
    driver.add(80)
    done = watched(script(HOLD + "    hold('gpu1', 76), time.sleep(2.5)"))
    assert (devices(done.report), done.report["alerts"]) == ({"cuda:1": 76}, [])


@pytest.mark.slow
def test_growth_is_forecast_from_outside(driver, watched, script):
    driver.add(80)
    done = watched(script(HOLD + "    for n in range(1, 180): hold('gpu0', n * 0.42), time.sleep(0.05)\n    exit(1)"))
    assert [(alert["kind"], alert["pool"]) for alert in done.report["alerts"]][:1] == [("forecast", "cuda:0")]
    assert "cuda:0 memory may run out" in done.stderr


def test_a_lost_device_is_said_once_and_the_job_goes_on(driver, watched, script):
    driver.add(80)
    driver.set("gpu0/memory", "!15")
    done = watched(script("import time; time.sleep(2.5)"))
    assert (done.returncode, done.stderr.count("cannot read cuda:0: NVML error 15")) == (0, 1)


@pytest.mark.parametrize(("kind", "pool"), [("cuda", "cuda:1"), ("xpu", "xpu:0")])
def test_a_device_is_known_by_its_identifier_and_its_cache_is_left_out(
    driver, with_double, watched, script, monkeypatch, kind, pool
):
    driver.add(80)
    driver.add(80, used=10)
    monkeypatch.setenv("DOUBLE_KIND", kind)
    job = f"""
        import time, torch, memwarden
        kept = torch.empty(1 << 30, device="{kind}:0")
        torch.pools[0][2] = 9 << 30
        with memwarden.Guard() as guard:
            for _ in range(10):
                time.sleep(0.05), guard.step()
    """
    # The driver goes on showing the cache after its process has ended.
    lingering = ["sh", "-c", '"$@" && sleep 1.2', "sh", *script(job)]
    assert devices(watched(lingering).report) == {pool: 2 if kind == "cuda" else 1}


@pytest.mark.parametrize("hip", [None, "6.1"])
def test_a_device_is_known_under_a_pytorch_that_gives_no_identifier(
    driver, with_double, watched, script, tmp_path, hip
):
    library = tmp_path / ("_C.so" if hip else "libcuda.so.1")
    source = Path(__file__).with_name("uuids.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True)
    driver.add(80, used=70)
    driver.add(80, used=2)
    driver.set("gpu1/uuid", "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1")
    job = f"""
        import ctypes, time, types, torch, memwarden
        torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(total_memory=64 << 30)
        torch.version, torch._C.__file__ = types.SimpleNamespace(hip={hip!r}), "{library}"
        ctypes.CDLL("{library}")
        kept = torch.empty(1 << 30, device="cuda:0")
        with memwarden.Guard() as guard:
            for _ in range(10):
                time.sleep(0.05), guard.step()
    """
    assert devices(watched(script(job)).report) == {"cuda:1": 2}


@pytest.mark.slow
def test_a_device_is_still_read_after_steps_have_stopped(driver, with_double, watched, script):
    driver.add(80)
    driver.add(80)
    job = """
    import torch, memwarden
    kept = torch.empty(1 << 30, device="cuda:0")
    with memwarden.Guard() as guard:
        for _ in range(10):
            time.sleep(0.05), guard.step()
    time.sleep(6)
    for n in range(1, 180):
        hold("gpu1", 1 + n * 0.42), time.sleep(0.05)
    exit(1)
    """
    report = watched(script(HOLD + job)).report
    assert devices(report)["cuda:1"] > 60
    assert [(alert["kind"], alert["pool"]) for alert in report["alerts"]] == [("forecast", "cuda:1")]
    assert "native_growth" not in [cause["kind"] for cause in report["causes"]]


@pytest.mark.slow
def test_a_driver_that_hangs_on_one_device_delays_neither_the_host_nor_another(driver, watched, script):
    driver.add(80)
    driver.add(80)
    # Opening a FIFO waits for a writer that never comes.
    (driver.folder / "gpu0/memory").unlink()
    os.mkfifo(driver.folder / "gpu0/memory")
    job = """
    kept = []
    for n in range(1, 230):
        kept.append(b"x" * (1 << 20)), hold("gpu1", n * 0.33), time.sleep(0.05)
    exit(1)
    """
    done = watched(script(HOLD + job), "--limit", "260M")
    assert {alert["pool"] for alert in done.report["alerts"] if alert["kind"] == "forecast"} == {"host", "cuda:1"}
    assert done.report["notes"] == ["reading cuda:0 has hung; the other pools are still watched"]
