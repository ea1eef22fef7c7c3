"""What is said around a cause: the stack, the batch, the workers, the bill and the need."""

import re
import subprocess

import pytest

slow = pytest.mark.slow


def test_a_killed_job_is_told_how_it_got_there_and_what_it_had_asked_for(watched, script):
    job = """
        import time
        def widen(size):
            return b"x" * size
        def save_features():
            widen(2 << 30)
        time.sleep(2)
        save_features()
    """
    done = watched(script(job), limit="1600M")
    cause = done.report["causes"][0]
    assert cause["stack"] == ["job.py:8 in <module>", "job.py:6 in save_features", "job.py:4 in widen"]
    assert cause["during"] == "a save" and "bill" not in cause
    assert 2.0 <= float(re.match(r"at least ([\d.]+) GiB", cause["need"])[1]) < 2.05
    assert "  stack: job.py:8 in <module> > job.py:6" in done.stderr and "  needs: at least 2.0" in done.stderr


def test_memory_that_was_reserved_long_before_is_no_need(watched, script):
    job = """
        import mmap, time
        reserve = mmap.mmap(-1, 4 << 30, mmap.MAP_PRIVATE)
        time.sleep(5)
        kept = [b"x" * (1 << 20) for _ in range(900)]
    """
    assert "need" not in watched(script(job), limit="400M").report["causes"][0]


def test_an_allocators_reserve_is_no_need_while_growth_comes_from_new_requests(watched, script):
    job = """
        import mmap, time
        kept = []
        for count in range(900):
            kept.append(b"x" * (1 << 20))
            time.sleep(0.01)
            if count == 100:
                reserve = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)
    """
    assert "need" not in watched(script(job), limit="400M").report["causes"][0]


@slow
def test_a_long_batch_is_told_beside_the_usual_one_with_the_workers_and_the_bill(watched, script):
    job = """
        import time, torch
        torch.set_num_threads(1)
        def pad(rows):
            return {"tokens": torch.zeros(len(rows), max(rows)), "labels": torch.zeros(len(rows))}
        lengths = [100] * 160 + [12_000] + [100] * 40
        for batch in torch.utils.data.DataLoader(lengths, batch_size=4, num_workers=2, collate_fn=pad):
            attention = batch["tokens"][:, :, None] + batch["tokens"][:, None]
            time.sleep(0.06)
    """
    cause = watched(script(job), limit="1100M").report["causes"][0]
    batch, workers = cause["during"].split("; ")
    assert (cause["kind"], batch) == ("spike", "the largest batch so far (4 x 12000, usually 4 x 100)")
    assert workers == "2 DataLoader workers with `prefetch_factor=2`"
    assert "12000 here and usually 100" in cause["fix"]


def test_the_bill_names_the_programs_that_held_the_memory(watched, script):
    script("import time; table = b'x' * (40 << 20); time.sleep(60)", "helper.py")
    job = """
        import subprocess, sys, time
        helpers = [subprocess.Popen([sys.executable, "helper.py"]) for _ in range(3)]
        time.sleep(3)
        kept = [b"x" * (1 << 20) for _ in range(900)]
    """
    done = watched(script(job), limit="400M")
    bill = done.report["causes"][0]["bill"]
    assert 0.94 < sum(item["bytes"] for item in bill) / (400 << 20) <= 1.01
    programs = dict(next(item for item in bill if item["use"] == "processes")["modules"])
    assert 120 << 20 < programs["3 x helper.py"] < 150 << 20
    assert "3 x helper.py" in done.stderr


def test_a_line_in_a_library_is_marked_as_such(watched, script, tmp_path, monkeypatch):
    (tmp_path / "site-packages/trainkit").mkdir(parents=True)
    script("bytearray(1 << 60)", "site-packages/trainkit/__main__.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    done = watched([script("")[0], "-m", "trainkit"])
    assert done.report["causes"][0]["library"] == "trainkit"
    assert "line: __main__.py:1 in the library trainkit" in done.stderr


@pytest.mark.parametrize("to_file", [True, False])
@pytest.mark.parametrize("has_bar", [True, False])
def test_a_message_starts_its_own_line_and_leaves_no_blank_one(script, tmp_path, to_file, has_bar):
    job = script(f"""
        import os, time, tqdm
        bar = tqdm.tqdm(total=9, disable={not has_bar})
        time.sleep(0.3)
        os._exit(0)
    """)
    with open(tmp_path / "log", "w") as file:
        words = ["memwarden", "run", "--out", tmp_path / "out", "--", *job]
        piped = subprocess.run(words, stderr=file if to_file else subprocess.PIPE).stderr
    before, found, _ = (piped or (tmp_path / "log").read_bytes()).partition(b"memwarden: the job completed")
    assert found and (before.endswith(b"it/s]\n") if has_bar else before == b"")


def test_what_one_statement_builds_is_no_leak(watched, script):
    job = """
        import time
        def rows():
            while True:
                time.sleep(0.01)
                yield [float(n) for n in range(8000)]
        table = list(rows())
    """
    cause = watched(script(job), limit="220M").report["causes"][0]
    assert (cause["kind"], cause["line"]) == ("too_large", 7) and "one at a time" in cause["fix"]


@pytest.mark.slow
def test_a_librarys_own_collection_is_not_to_be_made_a_deque(watched, script, tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    library = """
        class Tracker:
            def __init__(self):
                self._history = []
            def log(self, size):
                self._history.append(b"x" * size)
            def reset(self):
                self._history = []
    """
    script(library, "site-packages/tracking.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    job = "import time, tracking\nrun = tracking.Tracker()\nwhile True:\n    run.log(1 << 20)\n    time.sleep(0.07)"
    cause = watched(script(job), limit="200M").report["causes"][0]
    assert cause["holder"] == "run._history" and "in a `Tracker`: try its `reset()`" in cause["fix"]


@slow
@pytest.mark.parametrize(("batches", "outcome"), [(70, "completed"), (400, "oom_killed")])
def test_an_evaluation_that_gathers_is_warned_of_only_if_it_will_not_fit(watched, script, batches, outcome):
    job = f"""
        import time, torch, tqdm
        loader = torch.utils.data.DataLoader(range({batches}))
        outputs = []
        for _ in tqdm.tqdm(loader, disable=False):
            outputs.append(b"x" * (5 << 20))
            time.sleep(0.15)
    """
    report = watched(script(job), limit="850M").report
    forecasts = [alert for alert in report["alerts"] if alert["kind"] == "forecast"]
    assert (report["outcome"], bool(forecasts)) == (outcome, outcome == "oom_killed")
