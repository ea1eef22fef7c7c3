"""What the verdict, the report and the page show of a device's out-of-memory error."""

import json
import subprocess

import pytest

GIB = 1 << 30
# The error comes right after a step's report, and the process lingers.
LONG_BATCH = """
    import atexit, time, torch
    atexit.register(time.sleep, 2)
    weight = torch.nn.Parameter(torch.ones(1024, device="cuda"))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    def step(rows):
        hidden_states = torch.ones(rows, 1024, device="cuda") * weight
        for _ in range(40):
            hidden_states = hidden_states.tanh()
        hidden_states.sum().backward()
        time.sleep(0.25)
        optimizer.step()
    for rows in (8, 8, 8, 8, 1 << 17):
        step(rows)
"""


def page_data(done):
    page = done.out.with_suffix(".html")
    subprocess.run(["memwarden", "report", done.out, "--html", page], check=True)
    return json.loads(page.read_text().split('type="application/json">')[1].split("</script>")[0])


@pytest.mark.slow
def test_one_failure_is_one_event_at_the_peak_and_the_headline_says_what_it_was(standin, watched, script):
    standin()
    done = watched(script(LONG_BATCH))
    assert ") ran out of memory on cuda:0; the job failed with status 1 after" in done.stderr
    data = page_data(done)
    (event,) = [it for it in data["events"] if it["kind"] != "threshold"]
    assert event["kind"] == "error" and event["text"].endswith("ran out of memory on cuda:0")
    chart = data["charts"][0]
    line = next(series for series in chart["series"] if series["name"] == "peak")
    drawn = [value for t, value in zip(chart["times"][line["times"]], line["values"], strict=True) if t <= event["t"]]
    assert chart["title"] == "cuda:0 memory" and drawn[-1] * chart["unit"] > 15 * GIB
    assert "bill: activations 15.0 GiB · other tensors 512 MiB" in done.stderr
    (error,), bill = done.report["device_errors"], done.report["causes"][0]["bill"]
    assert sum(item["bytes"] for item in bill) + error["free_bytes"] == pytest.approx(16 * GIB, rel=0.005)
    assert "What held cuda:0 at the error" in done.out.with_suffix(".html").read_text()


@pytest.mark.slow
def test_a_peak_that_was_emptied_from_the_cache_was_still_reserved(standin, watched, script):
    standin()
    job = """
        import torch
        optimizer = torch.optim.SGD([torch.ones(1, device="cuda")], lr=0.1)
        first = torch.empty(2 << 28, device="cuda")
        del first
        torch.empty(3 << 28, device="cuda")
        torch.cuda.empty_cache()
        optimizer.step()
    """
    figures = watched(script(job)).report["allocators"]["cuda:0"]
    assert (figures["peak_allocated_bytes"] // GIB, figures["peak_reserved_bytes"] // GIB) == (3, 5)


@pytest.mark.slow
def test_another_librarys_error_is_not_taken_for_one_that_was_caught(standin, watched, script):
    standin()
    job = """
        import contextlib, torch
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(20 << 28, device="cuda")
        raise RuntimeError("Triton Error [CUDA]: out of memory")
    """
    done = watched(script(job))
    assert [(it["number"], it["fatal"]) for it in done.report["device_errors"]] == [(1, False), (2, True)]
    assert [event["kind"] for event in page_data(done)["events"]] == ["refused", "error"]


def test_the_headline_names_the_hosts_shortage_too_unless_the_job_got_over_it(watched, script):
    assert ") ran out of host memory; the job failed with status 1" in watched(script("bytearray(1 << 60)")).stderr
    job = """
        import subprocess, sys, time, memwarden
        subprocess.run([sys.executable, "-c", "bytearray(1 << 60)"])
        with memwarden.Guard() as guard:
            for _ in range(200):
                time.sleep(0.003), guard.step()
        sys.exit(3)
    """
    done = watched(script(job))
    assert subprocess.check_output(["memwarden", "report", done.out], text=True).startswith("the job failed with")
