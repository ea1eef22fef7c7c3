"""The CI gate, the advice to a healthy job, and the commands' help."""

import json
import subprocess

import pytest
from recordings import GIB, MIB, Recording, memwarden, report


def finished(directory, used, **options):
    return Recording(limit=64 * GIB).work(100, used, **options).end().save(directory)


def check(*words):
    return memwarden("check", *words).returncode


def test_peak_and_baseline(tmp_path):
    base, noisy, worse = (finished(tmp_path / str(it), lambda t, it=it: it * MIB) for it in (1000, 1080, 1200))
    assert [check(base, "--max-peak", size) for size in ("1000M", "999M")] == [0, 1]
    assert [check(run, "--baseline", base) for run in (base, noisy, worse)] == [0, 0, 1]
    assert check(worse, "--baseline", base, "--tolerance", "0.25") == 0


def test_other_programs_on_the_machine_are_not_the_jobs(tmp_path):
    busy = finished(tmp_path, lambda t: GIB, others=lambda t: 8 * GIB + t * 100 * MIB)
    done = memwarden("check", busy, "--max-peak", "1.1G", "--no-leak")
    assert done.returncode == 0
    assert "estimated" in done.stdout
    assert report(busy)["request_bytes"] == 1280 * MIB


def test_a_job_cut_short_never_passes_or_gets_advice(tmp_path):
    crashed, good = Recording().work(5).end(1).save(tmp_path / "crashed"), finished(tmp_path / "good", lambda t: GIB)
    assert check(crashed, "--baseline", good) == 1
    assert check(Recording().work(5).save(tmp_path / "torn"), "--max-peak", "9G") == 1
    assert check(good, "--baseline", crashed) == 2
    assert report(crashed)["request_bytes"] is None


@pytest.mark.parametrize("words", [["nowhere"], ["."], [".", "--max-peak", "lots"], [".", "--tolerance", "0.1"], []])
def test_bad_usage(tmp_path, words):
    done = memwarden("check", *words, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "error" in done.stderr


@pytest.mark.parametrize(("most", "status"), [(5, 0), (1000, 1)])
def test_a_real_leak_far_from_the_limit(watched, script, most, status):
    job = script(f"""
        import collections, time
        kept = collections.deque(maxlen={most})
        for _ in range(70):
            kept.append(b"x" * (2 << 20))
            time.sleep(0.05)
    """)
    done = watched(job, "--limit", "4G")
    assert check(done.out, "--no-leak") == status
    text = memwarden("report", done.out).stdout
    assert ("--mem=64M" in text, "still growing" in text) == (status == 0, status == 1)


@pytest.mark.slow
def test_a_long_start_before_a_short_trial_is_no_leak(watched, script):
    job = script("""
        import time, memwarden
        loaded = []
        for _ in range(100):
            loaded.append(b"x" * (2 << 20))
            time.sleep(0.1)
        with memwarden.Guard() as guard:
            for _ in range(25):
                time.sleep(0.1)
                guard.step()
    """)
    assert check(watched(job, "--limit", "4G").out, "--no-leak") == 0


def test_completions_and_help():
    script = memwarden("completions", "bash").stdout
    complete = (
        'COMP_WORDS=(memwarden check --no); COMP_CWORD=2; _memwarden memwarden --no check; echo "${COMPREPLY[@]}"'
    )
    assert subprocess.check_output(["bash"], input=f"{script}\n{complete}", text=True) == "--no-leak\n"
    assert all("baseline" in memwarden("completions", shell).stdout for shell in ("zsh", "fish"))
    assert all("Examples:" in memwarden(it, "--help").stdout for it in ("run", "report", "watch", "check", "attach"))


def test_two_runs_at_once_on_one_machine_are_not_two_nodes(tmp_path):
    runs = [subprocess.Popen(["memwarden", "run", "--quiet", "--out", tmp_path, "--", "sleep", "1"]) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert len(json.loads(subprocess.check_output(["memwarden", "report", tmp_path, "--json"]))["nodes"]) == 1
