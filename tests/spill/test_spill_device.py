"""Spilling a device's memory to the host, with PyTorch's real allocator on the stand-in GPU."""

import json
import subprocess
import textwrap

import pytest

slow = pytest.mark.slow
GIB = 1 << 30
TRAINED = """
import atexit, time, torch
atexit.register(time.sleep, 0.3)
model = torch.nn.Linear(1024, 1024).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def take(gibibytes):
    return torch.empty(int(gibibytes * 2**28), device="cuda")
def step(rows=8, pause=0.11):
    model(torch.ones(rows, 1024, device="cuda")).tanh().sum().backward()
    optimizer.step()
    time.sleep(pause)
def on_host():
    free, total = torch.cuda.mem_get_info()
    return max(0, torch.cuda.memory_reserved() - (total - free - (400 << 20)))
"""


@pytest.fixture
def run(standin, watched, script):
    def run(source, *options, limit="16G", first_steps=3, **devices):
        standin(**{"bytes": 4 * GIB} | devices)
        done = watched(
            script(f"{TRAINED}[step() for _ in range({first_steps})]\n{textwrap.dedent(source)}"),
            "--spill",
            *options,
            limit=limit,
        )
        assert not any("switched itself off" in note for note in done.report["notes"])
        return done

    return run


@pytest.mark.slow
def test_a_long_batch_finishes_and_its_host_memory_is_given_back(run):
    done = run("""
        cached = take(3)
        del cached
        take(3.2)
        print(on_host())
        step(rows=1 << 19)
        [step() for _ in range(5)]
        print(on_host())
    """)
    assert (done.returncode, done.stdout) == (0, "0\n0\n")
    assert 2 * GIB <= done.report["spill"]["device_peak_bytes"]["cuda:0"] <= 8 * GIB
    assert "cuda:0 is full, so new memory comes from the host" in done.stderr
    assert "was spilled from cuda:0 to the host" in done.stderr
    cause = done.report["causes"][0]
    assert (cause["kind"], cause["pool"], cause["source"][:6]) == ("spike", "cuda:0", "model(")
    device = next(pool for pool in done.report["pools"] if pool["name"] == "cuda:0")
    assert device["peak_bytes"] > 6 * GIB and "device_errors" not in done.report
    checked = subprocess.run(["memwarden", "check", done.out], capture_output=True, text=True)
    assert checked.returncode == 0 and "from a device to the host" in checked.stdout


@pytest.mark.slow
def test_what_is_meant_to_fail_still_fails(run):
    done = run(
        """
        from accelerate.utils import find_executable_batch_size
        @find_executable_batch_size(starting_batch_size=6)
        def search(size):
            take(size)
            return size
        def own_search(size):
            try:
                step(rows=size << 17)
                return size
            except torch.OutOfMemoryError:
                return None
        def convolve(channels):
            images = torch.empty(1, 1, 1024, 1024, device="cuda")
            return torch.nn.Conv2d(1, channels, 1, bias=False).cuda()(images)
        print(search(), own_search(3), own_search(1), on_host())
        try:
            convolve(1)
        except RuntimeError as error:
            print("engine" in str(error), on_host())
        """,
        workspace_bytes=5 * GIB,
    )
    assert done.stdout == "3 None 1 0\nTrue 0\n"
    assert "device_peak_bytes" not in done.report["spill"]
    assert any(note.startswith("`own_search` in job.py handles") for note in done.report["notes"])


@pytest.mark.slow
def test_the_hosts_limit_holds_and_the_device_keeps_room_for_its_libraries(run):
    done = run(
        """
        images = torch.empty(1, 1, 1024, 1024, device="cuda")
        kept = [take(2), torch.nn.Conv2d(1, 512, 1, bias=False).cuda()(images)]
        kept += [take(0.125) for _ in range(14)]
        print(torch.cuda.mem_get_info()[0] >> 20, flush=True)
        take(2)
        """,
        limit="6G",
    )
    assert int(done.stdout) >= 256 and done.returncode == 1
    assert 2 * GIB < done.report["spill"]["device_peak_bytes"]["cuda:0"] < 3 * GIB
    assert "some device memory could not spill, as the host has no room for it" in done.report["notes"]
    assert done.report["device_errors"][0]["fatal"]


@pytest.mark.slow
def test_a_first_step_keeps_room_for_libraries_and_the_collector_cannot_hang_a_spill(run):
    done = run(
        """
        import gc, threading
        kept = [take(0.0625) for _ in range(70)]
        print(torch.cuda.mem_get_info()[0] >> 20)
        threads = set()
        gc.callbacks.append(lambda *_: threads.add(threading.get_ident()))
        gc.set_threshold(1, 1000, 1000)
        kept += [take(0.0625) for _ in range(10)]
        print(threads == {threading.get_ident()} and gc.isenabled())
        """,
        first_steps=0,
    )
    free, collects_on_main_thread_only = done.stdout.split()
    # A tensor that is freed on the agent's thread waits for the allocator, which is waiting for that thread.
    assert int(free) >= 256 and collects_on_main_thread_only == "True"


@slow
def test_a_leak_is_named_and_no_end_is_forecast_at_the_devices_size(run):
    done = run("""
        outputs = []
        for _ in range(150):
            outputs.append(take(0.04))
            step(pause=0.08)
    """)
    assert done.returncode == 0 and done.report["spill"]["step_time"]
    assert [(it["kind"], it["holder"]) for it in done.report["causes"]] == [("retained_objects", "outputs")]
    forecasts = [it for it in done.report["alerts"] if it["kind"] == "forecast"]
    assert all(it["limit_step"] > 250 and it["spill_bytes"] > 8 * GIB for it in forecasts)


@slow
def test_expandable_segments_fail_as_without_the_flag_and_say_why(run, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    done = run("take(5)")
    assert done.returncode == 1 and "can't spill under `expandable_segments`" in done.stderr


@slow
def test_threads_and_devices_spill_side_by_side(run):
    done = run(
        """
        from concurrent.futures import ThreadPoolExecutor
        def work(index):
            for _ in range(20):
                kept = [torch.empty(1 << 28, device=f"cuda:{index % 2}") for _ in range(4)]
                del kept
                torch.cuda.empty_cache()
        list(ThreadPoolExecutor(4).map(work, range(4)))
        torch.cuda.empty_cache()
        print([torch.cuda.memory_reserved(index) >> 30 for index in range(2)], on_host())
        """,
        count=2,
        limit="20G",
    )
    assert (done.returncode, done.stdout) == (0, "[0, 0] 0\n")
    assert sorted(done.report["spill"]["device_peak_bytes"]) == ["cuda:0", "cuda:1"]


@slow
@pytest.mark.parametrize("finds", [False, True])
def test_the_trainer_spills_unless_it_searches_for_a_batch_size(run, finds):
    done = run(f"""
        import json, transformers
        class Model(torch.nn.Linear):
            def forward(self, x):
                return {{"loss": super().forward(x.expand(-1, 1 << 14, -1).contiguous()).tanh().mean()}}
        options = transformers.TrainingArguments(
            "out", per_device_train_batch_size=16, max_steps=2, auto_find_batch_size={finds}, save_strategy="no"
        )
        trainer = transformers.Trainer(Model(1024, 1024), options, train_dataset=[{{"x": torch.ones(1, 1024)}}] * 64)
        trainer.train()
        print(json.dumps(trainer._train_batch_size))
    """)
    assert done.returncode == 0
    assert (json.loads(done.stdout.splitlines()[-1]) < 16) == finds == ("device_peak_bytes" not in done.report["spill"])
