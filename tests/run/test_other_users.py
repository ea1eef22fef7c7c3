"""A job needs no root, and its neighbours on the machine can neither read it nor speak to it."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

# The system's own, since the tests' interpreter may be in a private folder.
PYTHON = "/usr/bin/python3"
# Like a pod's, these users have no name and no home.
OWNER, STRANGER = 61001, 61002
LEAK = Path(__file__).parents[2] / "examples/leaky_job.py"
WAIT = (
    "import os, sys; print(os.environ['MEMWARDEN_LINK'], os.environ['MEMWARDEN_AGENT'], flush=True); sys.stdin.read()"
)

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not os.path.exists(PYTHON), reason=f"needs root and {PYTHON}")


@pytest.fixture
def public():
    """A folder that anyone can write to, with the executable in it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o1777)
        shutil.copy(shutil.which("memwarden"), folder)
        yield Path(folder)
    for base in ("/tmp", "/dev/shm"):
        shutil.rmtree(f"{base}/memwarden-{OWNER}", ignore_errors=True)


def as_user(user, public):
    environment = {"PATH": f"{public}:{os.defpath}"}
    return {
        "user": user,
        "group": user,
        "extra_groups": [],
        "umask": 0,
        "cwd": public,
        "env": environment,
        "text": True,
    }


def start_waiting(public):
    command = ["memwarden", "run", "--quiet", "--out", "out", "--", PYTHON, "-c", WAIT]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **as_user(OWNER, public))


@pytest.mark.slow
def test_an_ordinary_user_gets_the_kill_the_forecast_and_the_line(public, capped):
    job = shutil.copy(LEAK, public)
    drop = ["setpriv", f"--reuid={OWNER}", f"--regid={OWNER}", "--clear-groups", public / "memwarden"]
    done = subprocess.run([*capped("260M"), *drop, "run", "--out", "out", "--", PYTHON, job], cwd=public)
    report = json.loads(subprocess.check_output(["memwarden", "report", "out", "--json"], **as_user(OWNER, public)))
    assert (done.returncode, report["outcome"], report["notes"]) == (137, "oom_killed", [])
    assert report["alerts"][0]["kind"] == "forecast"
    assert (report["causes"][0]["holder"], report["causes"][0]["line"]) == ("evaluator.samples", 15)


def test_a_stranger_is_refused_everything(public):
    with start_waiting(public) as run:
        link, agent = run.stdout.readline().split()
        while not (recordings := list(public.glob("out/*.jsonl"))):
            assert run.poll() is None
        attempts = [
            f"open('{recordings[0]}')",
            f"socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'{{}}', '{link}/socket')",
            f"os.symlink('census', '{link}/request-1')",
            f"open('{agent}/sitecustomize.py', 'a')",
        ]
        for attempt in attempts:
            command = [PYTHON, "-c", f"import os, socket; {attempt}"]
            stranger, owner = (
                subprocess.run(command, capture_output=True, **as_user(user, public)) for user in (STRANGER, OWNER)
            )
            assert "PermissionError" in stranger.stderr
            assert (owner.returncode, owner.stderr) == (0, "")
    assert run.returncode == 0


def test_a_folder_that_a_stranger_made_first_is_not_used(public):
    subprocess.run(["mkdir", "-m", "777", f"/tmp/memwarden-{OWNER}"], check=True, **as_user(STRANGER, public))
    with start_waiting(public) as run:
        paths = run.stdout.readline().split()
    assert [path.startswith(f"/dev/shm/memwarden-{OWNER}/") for path in paths] == [True, True]


def test_the_agents_path_on_one_node_tells_nothing_of_that_on_another(public):
    """`srun` carries `MEMWARDEN_AGENT` to nodes where a stranger could have made that path first."""
    agents = []
    for is_new_node in (True, False, True):
        if is_new_node:
            shutil.rmtree(f"/tmp/memwarden-{OWNER}", ignore_errors=True)
        with start_waiting(public) as run:
            agents.append(run.stdout.readline().split()[1])
    assert agents[0] == agents[1] != agents[2]


@pytest.mark.parametrize(("author", "offered"), [(OWNER, 1), (STRANGER, 0)])
def test_only_ones_own_save_is_resumed(public, author, offered):
    manifest = json.dumps({"format": 1, "step": 7, "unix_time": 0, "files": {}})
    plant = 'mkdir -p out/saves/step-7-a && echo "$0" > out/saves/step-7-a/memwarden-save.json'
    subprocess.run(["sh", "-c", plant, manifest], check=True, **as_user(author, public))
    command = ["memwarden", "run", "--rescue", "--out", "out", "--", "sh", "-c", 'cat "$MEMWARDEN_RESCUE_STATE/plan"']
    done = subprocess.run(command, capture_output=True, **as_user(OWNER, public))
    assert len(json.loads(done.stdout)["earlier"]) == offered
    assert ("belongs to another user" in done.stderr) != offered


def test_a_job_that_drops_to_another_user_runs_without_the_agent(public, watched):
    drop = ["setpriv", f"--reuid={OWNER}", f"--regid={OWNER}", "--clear-groups"]
    done = watched([*drop, PYTHON, "-c", "import time; time.sleep(2.5); print('finished')"])
    assert (done.returncode, done.stdout) == (0, "finished\n")
    assert "another user" in done.report["notes"][0]
