"""Bandwidth: for real within the host, and to a double whose link has known figures."""

import json
import re
import subprocess
import sys

import pytest

GIB = 2**30


def command(*options, before=()):
    return subprocess.run([*before, "memwarden", "bandwidth", *options], capture_output=True, text=True)


def test_with_no_accelerator_it_says_so_and_keeps_within_the_limit(driver, capped):
    report = json.loads(command("--json", before=capped("100M")).stdout)
    (curve,) = report["curves"]
    assert (report["device"], curve["direction"]) == (None, "host_to_host")
    assert "no accelerator" in report["notes"][0] and "keep within free memory" in report["notes"][1]
    assert curve["points"][-1]["bytes"] <= 16 << 20
    assert all(point["runs"] >= 7 and point["bytes_per_s"] > 0 and point["spread"] >= 0 for point in curve["points"])
    assert re.search(r"1(\.0+)? MiB +\d+\.\d\d ± ?\d+\.\d%", command("--largest", "1M").stdout)


def test_the_python_calls_with_no_accelerator(script):
    job = """
        import sys, memwarden
        sys.modules["torch"] = None
        found = memwarden.measure_bandwidth(largest="1M")
        assert found.seconds(2 << 20) > found.seconds(0) >= 0 and "no accelerator" in str(found)
        for call in [
            memwarden.profile_transfer_bandwidth,
            lambda: found.seconds(1, "host_to_device"),
            lambda: found.seconds(1, "up"),
            lambda: found.seconds(float("nan")),
            lambda: memwarden.measure_bandwidth(0),
            lambda: memwarden.measure_bandwidth(largest=1.5),
            lambda: memwarden.measure_bandwidth(largest=-1),
        ]:
            try:
                call()
            except Exception as error:
                print(type(error).__name__, error)
    """
    assert subprocess.check_output(script(job), text=True).splitlines() == [
        "RuntimeError Cannot profile transfer bandwidth: no accelerator available",
        "ValueError no host_to_device copies were measured",
        'ValueError direction must be one of host_to_device, device_to_host, both, host_to_host; got "up"',
        "ValueError nbytes must be a size in bytes, got NaN",
        "ValueError there is no device 0: PyTorch counts 0",
        "TypeError largest must be bytes or a size such as '64M', got 1.5",
        "ValueError the largest size must be at least 16 KiB, got 0 bytes",
    ]


@pytest.mark.parametrize("old", [False, True])
def test_the_default_call_its_order_its_floor_and_what_it_leaves(with_double, old):
    job = """
        import torch, memwarden
        torch.state.current = 1
        torch.start()
        print(memwarden.profile_transfer_bandwidth())
        torch.RATES[False, True] = 2**28
        print(memwarden.profile_transfer_bandwidth()[0])
        print([pool[2] for pool in torch.pools.values()], torch.state.contexts)
    """
    rates, floor, left = with_double(job, old=old)
    assert eval(rates) == pytest.approx([1 / 64 / (1e-5 + 1 / 64 / rate) for rate in (20, 24)])
    assert (floor, left) == ("1.0", "[0, 0, 0] {1}")


def test_the_fuller_call_recovers_every_route(with_double):
    job = """
        import json, torch, memwarden
        torch.state.free = 100 << 20
        found = memwarden.measure_bandwidth(1)
        print(json.dumps([found.as_dict(), found.seconds(24 << 30), found.seconds(9 << 30, pinned=False)]))
        print(torch.pools[1][3] >> 20, [pool[2] for pool in torch.pools.values()], torch.state.contexts)
    """
    found, left = with_double(job)
    report, *seconds = json.loads(found)
    rates = {(curve["direction"], curve["pinned"]): curve["bytes_per_s"] / GIB for curve in report["curves"]}
    up, down = "host_to_device", "device_to_host"
    assert rates == pytest.approx(
        {(up, True): 24, (down, True): 20, ("both", True): 20, (up, False): 9, (down, False): 0.5}
    )
    assert [curve["latency_s"] for curve in report["curves"]] == pytest.approx([1e-5] * 5)
    assert seconds == pytest.approx([1.00001] * 2)
    assert (report["device"], left) == ("cuda:1", "32 [0, 0, 0] {1}")


def test_a_device_without_streams_is_timed_from_the_host(with_double):
    job = """
        import memwarden
        print([curve["pinned"] for curve in memwarden.measure_bandwidth(largest="1M").as_dict()["curves"]])
    """
    assert with_double(job, "mps") == ["[False, False]"]


def test_the_command_points_out_a_degraded_link(driver, with_double):
    driver.add(40)
    driver.add(80)
    for name, figure in {"generation": 5, "rated_generation": 5, "lanes": 8, "rated_lanes": 16}.items():
        driver.set(f"gpu1/{name}", figure)
    text = command().stdout
    assert "cuda:0, Stand-in GPU, PCIe 5.0 x8 (29.3 of a rated 58.7 GiB/s)" in text
    assert "note: degraded link: 8 of 16 lanes" in text
    assert json.loads(command("--json", "--device", "1").stdout)["degraded"] is False
    assert "there is no device 2" in command("--device", "2").stderr


def test_the_command_names_what_is_missing(driver, tmp_path, monkeypatch):
    driver.add(80)
    done = command("--python", "/no/python")
    assert (done.returncode, done.stdout) == (2, "") and "cannot run /no/python" in done.stderr
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert f"{sys.executable} lacks torch" in command("--python", sys.executable).stderr
    (tmp_path / "torch.py").write_text("__version__ = '2.0+cpu'")
    assert "PyTorch 2.0+cpu in" in command().stderr
