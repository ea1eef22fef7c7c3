"""The readings and peak counters on each kind of accelerator, against a double of PyTorch's interface."""

import pytest

GIB = 2**30
BACKENDS = [("cuda", False), ("cuda", True), ("xpu", False), ("npu", True), ("mps", False), ("mps", True)]


@pytest.mark.parametrize(("kind", "old"), BACKENDS)
def test_counters_and_cache(with_double, kind, old):
    job = f"""
        import torch, memwarden
        kept, spike = torch.empty(5 << 28, device="{kind}:0"), torch.empty(9 << 28, device="{kind}:0")
        memwarden.peak_device_memory()
        del spike
        memwarden.print_device_mem_info("after")
        print(memwarden.peak_device_memory())
        print(memwarden.get_vram_usage()[0])
        memwarden.empty_cache()
        memwarden.reset_peak_device_memory()
        print(*memwarden.peak_device_memory().values())
        print(*{{interface for interface, _ in torch.state.calls}})
    """
    assert with_double(job, kind, old) == [
        "after: cur 1.25GB, max 3.50GB.",
        str({"peak_memory_allocated_bytes": 14 << 28, "peak_memory_reserved_bytes": 14 << 28}),
        str({"device": 0, "ratio": 3.5 / 64, "used": 14 << 28, "total": 64 * GIB}),
        f"{5 << 28} {5 << 28}",
        "own" if old else "neutral",
    ]


def test_nothing_starts_the_backend_or_opens_a_context(driver, with_double):
    driver.add(40, used=1)
    driver.add(80, used=2)
    job = """
        import torch, memwarden
        def everything():
            memwarden.print_device_mem_info(), memwarden.peak_device_memory()
            memwarden.reset_peak_device_memory(), memwarden.empty_cache()
            with memwarden.Guard(empty_cache_steps=1, reset_peaks=True) as guard:
                guard.step()
            totals = [device["total"] >> 30 for device in memwarden.get_vram_usage()]
            print(totals, torch.state.started, torch.state.contexts, ("own", "synchronize") in torch.state.calls)
        everything()
        torch.state.current = 1
        kept = torch.empty(1, device="cuda:1")
        everything()
    """
    lines = with_double(job)
    assert lines[0] == "VRAM usage: cur 0.00GB, max 0.00GB."
    # Once PyTorch has started, its own order is known.
    assert (lines[2], lines[5]) == ("[40, 80] False set() False", "[80, 40] True {1} False")


@pytest.mark.parametrize(
    ("reset", "expected", "users_peak"), [(False, {"high_water": 8.0}, 8), (True, {"peak": 3.0}, 1)]
)
def test_a_users_peak_counter_is_reset_only_when_asked(with_double, reset, expected, users_peak):
    job = f"""
        import torch, memwarden
        kept = torch.empty(1 << 30, device="cuda:0")
        with memwarden.Guard(reset_peaks={reset}) as guard:
            for gibibytes in (7, 2):
                torch.empty(gibibytes << 30, device="cuda:0")
                guard.step()
                peaks = guard.peaks()
        print({{name[13:-3]: size for name, size in peaks.items() if name.startswith("memory/cuda0_")}})
        print(memwarden.peak_device_memory()["peak_memory_allocated_bytes"] >> 30)
    """
    assert with_double(job)[1:] == [str({"allocated": 1.0, **expected}), str(users_peak)]


def test_a_failing_backend_does_not_stop_training(with_double, capfd):
    job = """
        import torch, memwarden
        torch.start()
        torch.cuda.device_count = lambda: 1 / 0
        with memwarden.Guard(1e-9, check_every_steps=1, repeat_warning_steps=1) as guard:
            guard.step(), guard.step(), guard.peaks()
    """
    assert [line[:22] for line in with_double(job)[1:]] == ["[MemWarn][RAM] step=1,", "[MemWarn][RAM] step=2,"]
    assert capfd.readouterr().err.count("cannot read device memory") == 1


def test_a_guard_forecasts_a_device_with_no_supervisor(with_double, capfd):
    job = """
        import time, torch, memwarden
        kept = []
        with memwarden.Guard() as guard:
            for _ in range(110):
                kept.append(torch.empty(1 << 29, device="xpu:0"))
                time.sleep(0.04), guard.step()
    """
    with_double(job, "xpu")
    assert capfd.readouterr().err.count("warning[forecast]: xpu:0 memory may run out") == 1
