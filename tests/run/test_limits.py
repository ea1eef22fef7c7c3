"""Real kernel limits: warnings, kills and the account of them."""

import json
import os
import subprocess
import sys

import pytest

MIB = 1 << 20
LEAK = """
    import time
    kept = []
    while True:
        kept.append(b"x" * (1 << 20))
        time.sleep(0.07)
"""
HOG = "data = b'x' * (400 << 20)"


def test_status_gives_the_cgroups_limit(capped):
    host = json.loads(subprocess.check_output([*capped("600M"), "memwarden", "status", "--json"]))["pools"][0]
    assert (host["name"], host["limit_bytes"]) == ("host", 600 * MIB)
    assert host["limit_source"].startswith("cgroup v1 /")
    assert 0 < host["used_bytes"] < 50 * MIB


def test_a_leak_is_forecast_hooked_and_accounted_for(watched, script, tmp_path):
    done = watched(script(LEAK), "--on-alert", "cat >> alerts", limit="200M")
    report = done.report
    assert (done.returncode, report["outcome"], report["exit_code"]) == (137, "oom_killed", 137)
    assert report["pools"][0]["peak_bytes"] > 185 * MIB
    assert report["alerts"][0]["kind"] == "forecast"
    assert report["alerts"][0]["used_bytes"] < 140 * MIB
    hooked = [json.loads(line) for line in (tmp_path / "alerts").read_text().splitlines()]
    assert [alert["at_s"] for alert in hooked] == [alert["at_s"] for alert in report["alerts"]]
    assert done.stderr.index("may run out") < done.stderr.index("`kept`") < done.stderr.index("the kernel killed")


def test_a_killed_worker_counts_when_its_parent_exits_1(watched):
    done = watched(["sh", "-c", f'"$0" -c "{HOG}" || exit 1', sys.executable], limit="150M")
    assert (done.returncode, done.report["outcome"]) == (1, "oom_killed")


def test_a_kill_that_the_job_survives_is_only_noted(watched):
    report = watched(["sh", "-c", f'"$0" -c "{HOG}"; sleep 0.5', sys.executable], limit="150M").report
    assert report["outcome"] == "completed"


@pytest.mark.parametrize("rest", ["| cat", "; sleep 3; echo later >&2"])
@pytest.mark.slow
def test_a_kill_that_the_command_outlives_is_told_with_its_cause_and_fails_check(watched, script, rest):
    leak = script("import time\nkept = []\nwhile True:\n    kept.append(b'x' * (1 << 20))\n    time.sleep(0.04)")
    done = watched(["sh", "-c", f'"$0" "$1" {rest}', *leak], limit="200M")
    said = done.stderr.partition("later\n")[0]
    assert done.returncode == 0 and "OOM kill: the kernel killed" in said
    assert not any(lie in done.stderr for lie in ("growth has stopped", "ends before", "completed"))
    assert done.report["causes"][0]["holder"] == "kept"
    checked = subprocess.run(["memwarden", "check", done.out], capture_output=True, text=True)
    assert checked.returncode == 1 and "FAIL oom-kill" in checked.stdout


def test_a_limit_without_its_unit_is_ignored_and_that_is_said(watched):
    done = watched(["sleep", "0.5"], "--limit", "8000")
    assert "8000 bytes is ignored" in done.stderr and not done.report["alerts"]
    assert done.report["pools"][0]["limit_source"] != "--limit"


def test_few_descriptors_and_many_processes_hide_no_leak(script, tmp_path, capped):
    leak = script("import time\nkept = []\nwhile True:\n    kept.append(b'x' * (1 << 20))\n    time.sleep(0.04)")
    job = ["sh", "-c", 'for _ in $(seq 70); do sleep 20 >&- 2>&- & all="$all $!"; done; "$0" "$1"; kill $all', *leak]
    run = ["memwarden", "run", "--out", tmp_path / "out", "--", *job]
    done = subprocess.run([*capped("220M"), "prlimit", "--nofile=80", *run], capture_output=True, text=True)
    assert "cause[retained_objects]: `kept`" in done.stderr and "cause[neighbour]" not in done.stderr


def test_a_process_is_named_for_what_its_wrapper_became(watched):
    done = watched(["sh", "-c", "sleep 1; exec sleep 3"], "--diagnose")
    (recording,) = done.out.iterdir()
    facts = [json.loads(line)[1] for line in recording.read_text().splitlines()]
    processes = [fact["process"] for fact in facts if "process" in fact]
    assert [it["name"] for it in processes if it["pid"] == processes[0]["pid"]][-1] == "sleep"


def test_sigkill_by_hand_is_not_an_oom_kill(watched, script):
    source = "import os, time; data = b'x' * (100 << 20); time.sleep(0.5); os.kill(os.getpid(), 9)"
    report = watched(script(source), limit="150M").report
    assert (report["outcome"], report["causes"]) == ("signalled", [])


def test_file_cache_is_not_use(watched, script):
    source = """
        with open("big", "w+b") as file:
            for _ in range(300):
                file.write(b"x" * (1 << 20))
            for _ in range(3):
                file.seek(0)
                while file.read(1 << 20):
                    pass
    """
    report = watched(script(source), limit="150M").report
    assert (report["outcome"], report["alerts"]) == ("completed", [])
    assert report["pools"][0]["peak_bytes"] < 60 * MIB


def test_a_peak_between_readings_counts(watched, script):
    source = "import time; time.sleep(1.3); bytearray(60 << 20); time.sleep(1.3)"
    assert watched(script(source), limit="8G").report["pools"][0]["peak_bytes"] > 60 * MIB


def test_a_declared_limit_counts_orphans_counts_forks_once_and_never_kills(watched, script):
    source = """
        import os, time
        if os.fork() == 0:
            if os.fork() == 0:
                shared = b"x" * (120 << 20)
                os.fork(), os.fork()
                time.sleep(2.5)
            os._exit(0)
        time.sleep(3)
    """
    report = watched(script(source), "--limit", "100M").report
    assert (report["outcome"], report["pools"][0]["limit_source"]) == ("completed", "--limit")
    assert 120 * MIB < report["pools"][0]["peak_bytes"] < 180 * MIB
    assert [alert["kind"] for alert in report["alerts"]] == ["threshold"]


def test_slurms_grant_is_a_limit(watched):
    pool = watched(["true"], env=os.environ | {"SLURM_MEM_PER_NODE": "512"}).report["pools"][0]
    assert (pool["limit_bytes"], pool["limit_source"]) == (512 * MIB, "SLURM_MEM_PER_NODE")


def test_a_job_that_enters_a_cgroup_is_followed(watched, capped):
    report = watched([*capped("150M"), sys.executable, "-c", f"import time; time.sleep(1.5); {HOG}"]).report
    assert (report["outcome"], report["pools"][0]["limit_bytes"]) == ("oom_killed", 150 * MIB)


def test_a_job_that_crawls_at_the_limit_is_told_so(watched, script):
    source = """
        import mmap, os, time
        with open("table", "w+b") as file:
            for _ in range(40):
                file.write(b"x" * (1 << 20))
            os.fsync(file.fileno())
            table = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        ballast = b"x" * (375 << 20)
        while not os.path.exists("told"):
            sum(table[::4096])
    """
    done = watched(script(source), "--on-alert", "grep -q thrash && touch told", limit="400M", timeout=100)
    assert "may hang" in done.stderr


@pytest.mark.slow
def test_a_spike_under_a_declared_limit_is_traced(watched, script):
    source = "import time\ntime.sleep(1)\nfor _ in range(2):\n    spike = b'x' * (1500 << 20)"
    recording = next(watched(script(source), "--limit", "400M").out.iterdir()).read_text()
    assert 'job.py","line":4' in recording


@pytest.mark.parametrize("backing", ["file", "anonymous"])
def test_locked_pages_count_once(watched, script, tmp_path, backing):
    with open(tmp_path / "data", "wb") as file:
        file.truncate(100 << 20)
    source = f"""
        import ctypes, mmap, time
        with open("data", "rb") as file:
            libc = ctypes.CDLL(None)
            libc.mmap.restype = ctypes.c_void_p
            kind = (mmap.MAP_SHARED, file.fileno()) if {backing == "file"} else (mmap.MAP_PRIVATE | mmap.MAP_ANON, -1)
            access = mmap.PROT_READ | mmap.PROT_WRITE * (kind[1] < 0)
            address = libc.mmap(None, 100 << 20, access, *kind, ctypes.c_long(0))
        print(libc.mlock(ctypes.c_void_p(address), 100 << 20))
        time.sleep(3)
    """
    done = watched(script(source), limit="400M")
    if done.stdout != "0\n":
        pytest.skip("needs the right to lock 100 MiB")
    assert 100 << 20 < done.report["pools"][0]["peak_bytes"] < 140 << 20
