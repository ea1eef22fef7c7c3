"""Relief, restarts and failed saves, under real kernel limits, with jobs that import no framework."""

import gzip
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from rescue_tools import entries, job, rescue, unbroken_log

ASK = "os.symlink('1', os.environ['MEMWARDEN_RESCUE_STATE'] + '/save')"


def at_steps(steps, action=ASK, **more):
    return {**os.environ, "DURING_STEP": f"if step in {steps}: {action}", **more}


@pytest.mark.slow
def test_a_leak_finishes_with_no_step_lost(tmp_path, capped):
    assert subprocess.run([*capped("200M"), *job("loop", 400, 1024, 0)], cwd=tmp_path).returncode == -9
    done = rescue(tmp_path / "job", job("loop", 400, 1024, 0.04), before=capped("200M"))
    assert (done.returncode, done.report["outcome"], done.report["restarts"]) == (0, "completed", 2)
    assert (tmp_path / "job/steps.log").read_text() == unbroken_log(400)
    assert done.stdout.count("after training") == 1
    assert "kept" in done.report["causes"][0]["holder"]
    (recording,) = (tmp_path / "job/out").iterdir()
    for later_try in recording.read_text().split('"kind":"restarted"')[1:]:
        first_peak = re.search(r'"pool":"host","floor":\d+,"peak":(\d+)', later_try)[1]
        assert int(first_peak) < 100 << 20, "the last try's peak was counted in this one"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [pytest.param(it, marks=[pytest.mark.exhaustive] * (it >= 2)) for it in range(20)])
def test_seeded_leaks(tmp_path, capped, seed):
    draw = random.Random(seed)
    limit_mib, steps_to_fill = draw.randint(120, 600), draw.randint(40, 300)
    steps = int(steps_to_fill * draw.uniform(1.2, 3.0))
    command = job("loop", steps, limit_mib * 1024 // steps_to_fill, 0.04)
    done = rescue(tmp_path, command, before=(inside := capped(f"{limit_mib}M")))
    assert (done.returncode, done.report["outcome"]) == (0, "completed")
    assert "oom_kill 0" in Path(inside[-1], "memory.oom_control").read_text()
    assert (tmp_path / "steps.log").read_text() == unbroken_log(steps)
    tries = zip(entries(done.report, "asked"), entries(done.report, "resumed"), strict=True)
    print("ADDED", [round(back["at_s"] - asked["at_s"], 2) for asked, back in tries], "OF", done.report["duration_s"])


@pytest.mark.slow
def test_a_job_that_ends_in_time_is_left_alone(tmp_path, capped):
    done = rescue(tmp_path, job("loop", 335, 1024), before=capped("400M"))
    assert done.returncode == 0 and done.report["pools"][0]["peak_bytes"] > 340 << 20
    assert not entries(done.report, "asked") and not entries(done.report, "relieved")


@pytest.mark.slow
def test_collecting_is_enough_for_cycles(tmp_path, capped, script):
    command = script("""
        import gc, time
        gc.disable()
        for step in range(250):
            cycle = [b"x" * (2 << 20)]
            cycle.append(cycle)
            time.sleep(0.04)
    """)
    done = rescue(tmp_path, command, before=capped("250M"))
    assert (done.returncode, done.report["restarts"]) == (0, 0)
    assert len(entries(done.report, "relieved")) >= 2
    assert "only has its caches emptied" in done.stderr


def test_restarts_end_and_the_same_command_resumes(tmp_path):
    command, asking = job("loop", 30, 0, 0), at_steps([5, 9])
    stopped = rescue(tmp_path, command, "--max-restarts", "1", env=asking)
    assert (stopped.returncode, stopped.report["outcome"], stopped.report["restarts"]) == (75, "rescued", 1)
    assert "after training" not in stopped.stdout
    assert [path.name[:7] for path in (tmp_path / "out/saves").iterdir()] == ["step-9-"]
    assert rescue(tmp_path, command, env=asking).returncode == 0
    assert (tmp_path / "steps.log").read_text() == unbroken_log(30)


def test_a_restart_that_gains_nothing_is_the_last(tmp_path):
    done = rescue(tmp_path, job("loop", 30, 0, 0), env=at_steps([5, 6], f"{ASK}; guard.step(5)"))
    assert (done.returncode, done.report["restarts"]) == (75, 1)
    assert "gained no steps" in done.stderr


@pytest.mark.parametrize("change", ["arguments", "cut short", "no manifest"])
def test_another_jobs_save_or_a_broken_one_is_not_resumed(tmp_path, change):
    assert rescue(tmp_path, job("loop", 30, 0, 0), "--max-restarts", "0", env=at_steps([5])).returncode == 75
    (save,) = (tmp_path / "out/saves").iterdir()
    (tmp_path / "steps.log").unlink()
    if change == "cut short":
        (save / "state/state.json").write_text("{")
    elif change == "no manifest":
        (save / "memwarden-save.json").unlink()
    done = rescue(tmp_path, job("loop", 30, int(change == "arguments"), 0))
    assert "is not resumed from" in done.stderr and save.exists()
    assert (tmp_path / "steps.log").read_text() == unbroken_log(30)


def test_a_kill_during_a_save_leaves_the_last_one_whole(tmp_path):
    command = job("loop", 30, 0, 0)
    killed = rescue(tmp_path, command, env=at_steps([5, 9], DURING_SAVE="if step == 9: os.kill(os.getpid(), 9)"))
    assert (killed.returncode, killed.report["outcome"]) == (137, "signalled")
    assert "resuming after step 5" in rescue(tmp_path, command).stderr
    assert (tmp_path / "steps.log").read_text() == unbroken_log(30)


def test_a_full_disk_fails_the_save_and_not_the_job(tmp_path):
    filling = at_steps([5], DURING_SAVE="Path = type(folder); Path('/dev/full').write_text('x')")
    done = rescue(tmp_path, job("loop", 30, 0, 0), env=filling)
    assert (done.returncode, done.report["restarts"]) == (0, 0)
    assert "No space left" in entries(done.report, "failed")[0]["reason"]
    assert not (tmp_path / "out/saves").exists()


def test_no_save_goes_to_memory(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        (tmp_path / "out").symlink_to(memory)
        done = rescue(tmp_path, job("loop", 30, 0, 0), env=at_steps([5]))
        assert done.returncode == 0 and "memory-backed" in done.stderr
        assert entries(done.report, "saved")[0]["folder"].startswith(str(tmp_path / "state"))
        done = rescue(tmp_path, job("loop", 30, 0, 0), env=at_steps([5], XDG_STATE_HOME=memory))
        assert done.returncode == 0 and "every directory that a save could go to" in done.stderr


def test_a_shell_does_not_run_its_next_line_after_a_save(tmp_path):
    line = f"{shlex.join(job('loop', 30, 0, 0))} | cat; echo published"
    done = rescue(tmp_path, ["sh", "-c", line], env=at_steps([5]))
    assert (done.returncode, done.report["restarts"], done.stdout.count("published")) == (0, 1, 1)


def test_a_second_training_is_not_restarted(tmp_path):
    line = f"{shlex.join(job('loop', 3, 0, 0))} && {shlex.join(job('loop', 30, 0, 0))}"
    done = rescue(tmp_path, ["sh", "-c", line], env=at_steps([5]))
    assert (done.returncode, done.report["restarts"]) == (0, 0)
    assert "training a second time" in done.stderr


def test_only_the_last_trys_processes_are_ended(tmp_path):
    left = Path(f"/dev/shm/memwarden-test-{os.getpid()}")
    strays = f"os.system('trap \"\" TERM; setsid sleep 300 >&- 2>&- & echo $! > stray; echo x > {left}'); {ASK}"
    sibling = ["sh", "-c", 'sleep 300 >&- 2>&- & echo $! > sibling; exec "$@"', "sh"]
    try:
        done = rescue(tmp_path, job("loop", 30, 0, 0), before=sibling, env=at_steps([5], strays))
        assert done.returncode == 0 and left.exists() and "appeared in /dev/shm" in done.stderr
        assert not Path("/proc", (tmp_path / "stray").read_text().strip()).exists()
        assert "(sleep) S" in Path("/proc", (tmp_path / "sibling").read_text().strip(), "stat").read_text()
    finally:
        left.unlink(missing_ok=True)
        os.kill(int((tmp_path / "sibling").read_text()), 9)


@pytest.mark.parametrize("send", ["os.kill(os.getppid(), 15)", "os.killpg(0, 15)"])
def test_sigterm_gets_a_save_and_no_restart(tmp_path, send):
    done = rescue(tmp_path, job("loop", 3000, 0), env=at_steps([5], send))
    assert (done.returncode, done.report["outcome"], done.report["restarts"]) == (75, "rescued", 0)


def test_sigterm_has_its_usual_effect_if_no_save_comes(tmp_path):
    stuck = at_steps([5], "os.kill(os.getppid(), 15); time.sleep(100)")
    assert rescue(tmp_path, job("loop", 30, 0), "--save-deadline", "0.3", env=stuck).returncode == 143
    failing = at_steps([5], "os.killpg(0, 15)", DURING_SAVE="1 / 0")
    assert rescue(tmp_path, job("loop", 3000, 0), env=failing).returncode == 143
    assert rescue(tmp_path, job("loop", 3000, 0), env=at_steps([5], "os.kill(os.getpid(), 15)")).returncode == 143


OWN_SAVES = """
    import os, pathlib, signal, sys, time
    asked, kept, file = [], [], pathlib.Path("step")
    if sys.argv[1] == "listens":
        signal.signal(signal.SIGUSR1, lambda *_: asked.append(1))
    for step in range(int(file.read_text()) if file.exists() else 0, 200):
        if asked:
            file.write_text(str(step))
            sys.exit(75)
        kept.append(b"x" * (1 << 20))
        print(step, os.environ["MEMWARDEN_RESTARTS"])
        time.sleep(0.04)
"""


def test_any_program_can_save_on_a_signal(tmp_path, capped, script):
    command = ["sh", "-c", f"{shlex.join(script(OWN_SAVES))} listens || exit $?"]
    done = rescue(tmp_path, command, "--no-agent", "--save-signal", "usr1", before=capped("160M"))
    assert (done.returncode, done.report["restarts"]) == (0, 1)
    assert [int(line.split()[0]) for line in done.stdout.splitlines()] == list(range(200))
    assert done.stdout.endswith("199 1\n")


def test_a_signal_that_would_kill_is_not_sent(tmp_path, script):
    done = rescue(tmp_path, [*script(OWN_SAVES), "deaf"], "--save-signal", "USR1", "--limit", "160M")
    assert done.returncode == 0 and "no process of the job handles SIGUSR1" in done.stderr


def test_without_rescue_none_of_it_is_imported(tmp_path, watched):
    check = at_steps([2], "print([name for name in sys.modules if 'rescue' in name])")
    assert "[]\n" in watched(job("loop", 3, 0, 0), env=check).stdout


@pytest.mark.parametrize("option", [["--save-signal", "KILL"], ["--save-deadline", "0"], ["--max-restarts", "-1"]])
def test_bad_options_are_named(option):
    done = subprocess.run(["memwarden", "run", *option, "--", sys.executable], capture_output=True, text=True)
    assert done.returncode == 2 and option[0] in done.stderr


def test_a_guard_needs_both_functions():
    from memwarden import Guard

    with pytest.raises(TypeError, match="save and load must both"):
        Guard(save=print)


def test_a_format_1_save_is_resumed(tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "out/saves")
    (tmp_path / "steps.log").write_text(unbroken_log(5))
    assert "resuming after step 5" in rescue(tmp_path, job("loop", 30, 0, 0)).stderr
    assert (tmp_path / "steps.log").read_text() == unbroken_log(30)


@pytest.mark.parametrize(
    ("place", "addition", "task", "resumed"),
    [("a", "# edited", "0", True), ("b", "", "0", True), ("b", "# another", "0", False), ("a", "", "1", False)],
)
def test_a_save_is_only_its_own_scripts_and_array_tasks(tmp_path, place, addition, task, resumed):
    def run(place, addition, variables):
        (tmp_path / place).mkdir(exist_ok=True)
        (tmp_path / place / "loop.py").write_text(Path(job("loop")[1]).read_text() + addition)
        return rescue(tmp_path, [sys.executable, f"{place}/loop.py", "9", "0"], "--max-restarts", "0", env=variables)

    assert run("a", "", at_steps([5], SLURM_ARRAY_TASK_ID="0")).returncode == 75
    said = run(place, addition, {**os.environ, "SLURM_ARRAY_TASK_ID": task}).stderr
    assert ("resuming after step 5" in said, "is not resumed from" in said) == (resumed, not resumed)


def test_a_restart_that_exits_without_resuming_is_no_success_and_keeps_the_save(tmp_path):
    once = ["sh", "-c", '[ -e steps.log ] || exec "$@"', "sh", *job("loop", 30, 0, 0)]
    done = rescue(tmp_path, once, env=at_steps([5]))
    assert (done.returncode, done.report["outcome"]) == (75, "rescued") and "without resuming" in done.stderr
    assert len(list((tmp_path / "out/saves").iterdir())) == 1


def test_background_work_and_compressed_files_are_whole_after_a_restart(tmp_path, script):
    command = script(f"""
        import gzip, os, pathlib, threading, time
        from concurrent.futures import ThreadPoolExecutor
        from memwarden import Guard
        def write(step):
            time.sleep(1.5)
            pathlib.Path(f"checkpoint-{{step}}").touch()
        threading.Thread(target=(stop := threading.Event()).wait).start()
        with ThreadPoolExecutor(1) as pool, gzip.open("log.gz", "at") as log, Guard(save=id, load=id) as guard:
            for step in range(guard.steps_done, 4):
                print(step, file=log)
                if step == 1:
                    pool.submit(write, step)
                    {ASK}
                guard.step()
        stop.set()
    """)
    done = rescue(tmp_path, command)
    assert (done.returncode, done.report["restarts"]) == (0, 1) and "still busy" not in done.stderr
    assert (tmp_path / "checkpoint-1").exists()
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"0\n1\n2\n3\n"


def test_a_running_jobs_save_is_left_to_it(tmp_path):
    """The two runs differ only in a variable. The first has been restarted, and waits at its sixth step."""
    variables = at_steps([3, 6], f"{ASK} if step == 3 else input('waiting\\n')")
    command = ["memwarden", "run", "--rescue", "--out", "out", "--", *job("loop", 8, 0)]
    with subprocess.Popen(command, cwd=tmp_path, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        assert b"waiting\n" in first.stdout
        second = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert "is still going" in second.stderr and list(tmp_path.glob("out/saves/step-3-*"))
        first.communicate(b"\n")
    assert (first.returncode, second.returncode) == (0, 0)


def test_a_kill_before_the_next_chance_to_save_is_said(tmp_path, capped):
    fill = "step == 20 and [(kept.append(b'x' * (1 << 20)), time.sleep(0.03)) for _ in range(400)]"
    done = rescue(tmp_path, job("loop", 50, 0), before=capped("200M"), env=os.environ | {"DURING_STEP": fill})
    assert done.returncode == 137 and "killed before it could save" in done.stderr
