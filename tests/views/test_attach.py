"""Watching a job that memwarden did not start."""

import signal

import pytest
from recordings import memwarden, report


@pytest.mark.slow
def test_a_leak_is_forecast_against_the_jobs_own_limit(tmp_path, script, capped, background):
    source = """
        import time
        print("ready", flush=True)
        kept = []
        while True:
            kept.append(b"x" * (2 << 20))
            time.sleep(0.1)
    """
    job = background(*capped("260M"), *script(source))
    job.stdout.readline()
    done = memwarden("attach", job.pid, "--out", tmp_path / "rec", "--on-alert", "echo hooked")
    assert (done.returncode, job.wait()) == (0, -signal.SIGKILL)
    assert all(part in done.stderr for part in ("can't be seen", "warning[forecast]", "hooked", "of watching"))
    found = report(tmp_path / "rec")
    assert (found["outcome"], found["exit_code"], found["pools"][0]["limit_bytes"]) == ("oom_killed", None, 260 << 20)
    # No census was taken, so nothing can be said of Python's objects.
    assert "no Python object" not in found["causes"][0]["summary"]


def test_leaving_does_not_touch_the_job(tmp_path, background, obedient):
    job = background(*obedient())
    watcher = background("memwarden", "attach", job.pid, "--out", "rec")
    watcher.stderr.readline()
    assert report(tmp_path / "rec")["outcome"] == "running"
    watcher.send_signal(signal.SIGINT)
    assert (watcher.wait(), job.poll()) == (0, None)
    assert memwarden("report", tmp_path / "rec").stdout.startswith("the job was left running")
    (tmp_path / "stop").touch()
    assert job.wait() == 0
    gone = memwarden("attach", job.pid)
    assert gone.returncode == 2 and f"no process {job.pid}" in gone.stderr
