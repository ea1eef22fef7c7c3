"""The examples for Kubernetes, Slurm and Ray.

Slurm's and Ray's servers listen on every address, so each test runs them in a network namespace of its own.
"""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
from rescue_tools import EXAMPLES, JOBS, job, report, unbroken_log

LEAK = """
    import os, pathlib, time
    hoard, log = [], pathlib.Path("termination-log")
    while "hoard" not in log.read_text():
        hoard.append(b"x" * (1 << 20))
        time.sleep(0.04)
    os.killpg(0, 9)
"""


def test_the_cause_and_the_recording_outlive_a_group_kill(tmp_path, capped, script):
    (log := tmp_path / "termination-log").touch()
    command = [*capped("300M"), "memwarden", "run", "--out", "out", "--", *script(LEAK)]
    variables = {**os.environ, "MEMWARDEN_TERMINATION_LOG": str(log)}
    assert subprocess.run(command, cwd=tmp_path, env=variables, start_new_session=True).returncode == -9
    assert "may run out" in log.read_text() and "cause[retained_objects]" in log.read_text()
    summary = report(tmp_path / "out")
    assert summary["outcome"] == "unknown" and "hoard" in summary["causes"][0]["holder"]


def test_the_termination_log_gets_the_verdict_unless_the_job_wrote_there(tmp_path, watched):
    (log := tmp_path / "termination-log").touch()
    variables = {**os.environ, "MEMWARDEN_TERMINATION_LOG": str(log)}
    watched(["sh", "-c", "exit 3"], env=variables)
    assert log.read_text().startswith("memwarden: the job failed with status 3")
    watched(["sh", "-c", f"echo mine > {log}"], env=variables)
    assert log.read_text() == "mine\n"


def isolated(script, *arguments):
    """Runs a shell script with a network, mounts and processes of its own, all of which end with it."""
    namespaces = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--uts", "--kill-child"]
    if not shutil.which("ip") or subprocess.run([*namespaces, "true"]).returncode != 0:
        pytest.skip("needs `ip`, and the right to make namespaces")
    # glibc resolves no IPv4 address for Slurm while 127.0.0.1 is the only one.
    network = "ip link set lo up; ip address add 127.0.0.2/8 dev lo; hostname localhost"
    return [*namespaces, "bash", "-ec", f"{network}; {script}", "bash", *arguments]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_slurm_requeues_a_saved_job(tmp_path):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        pytest.skip("needs Slurm and munge")
    # With no restarts allowed, each rescue is a requeue. No cgroup enforces --mem here, so the peak is checked.
    variables = {**os.environ, "MEMWARDEN_MAX_RESTARTS": "0"}
    submit = ["sbatch", "--mem=160M", str(EXAMPLES / "clusters/slurm.sbatch"), *job("loop", 200, 1024, 0.04)]
    command = isolated(f". {shlex.quote(str(JOBS / 'one_node_slurm.sh'))}", *submit)
    done = subprocess.run(command, cwd=tmp_path, env=variables, text=True, stdout=subprocess.PIPE)
    output = (tmp_path / "slurm-1.out").read_text()
    print(done.stdout, output)
    assert "JobState=COMPLETED" in done.stdout and "Restarts=1" in done.stdout
    assert (tmp_path / "steps.log").read_text() == unbroken_log(200) and output.count("after training") == 1
    host = report(tmp_path / "run-1")["pools"][0]
    assert host["limit_bytes"] == 160 << 20 and host["peak_bytes"] < host["limit_bytes"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_leaking_ray_train_job_finishes(tmp_path, capped):
    pytest.importorskip("ray")
    # Ray reads its node's memory where a container would show it, and kills at 80% of that.
    inside = capped("4G")
    as_container = f'mount --bind {inside[-1]} /sys/fs/cgroup/memory; "$@"'
    example = [sys.executable, str(EXAMPLES / "clusters/ray_train.py"), "190", "6", "1"]
    variables = {**os.environ, "RAY_memory_usage_threshold": "0.8", "RAY_USAGE_STATS_ENABLED": "0"}
    # Otherwise Ray lowers its workers' priority, and on a busy machine they starve.
    variables["RAY_worker_niceness"] = "0"
    command = [*inside, *isolated(as_container, *example)]
    done = subprocess.run(command, cwd=tmp_path, env=variables, text=True, capture_output=True)
    print(output := done.stdout + done.stderr)
    assert done.returncode == 0 and "resuming after step" in output
    assert "running low on memory" not in output
    assert not (tmp_path / "runs/leaky/memwarden/saves").exists()
    first = report(min((tmp_path / "runs/leaky/memwarden").glob("*.jsonl")))
    host, cause = first["pools"][0], first["causes"][0]
    checked = ["memwarden", "check", tmp_path / "runs/leaky/memwarden", "--max-peak", "4G"]
    peak = subprocess.run(checked, capture_output=True, text=True).stdout
    assert "host peaked at" in peak and "other programs" not in peak
    assert host["limit_bytes"] == int(0.8 * (4 << 30)) and host["limit_source"].startswith("Ray's kill threshold, 80%")
    assert first["outcome"] == "rescued" and cause["holder"].endswith(".pictures")
    assert cause["source"].startswith("self.pictures.append(") and "cause[retained_objects]" in output
