"""The agent counts steps, and keeps out of the way."""

import glob
import os
import shutil
import subprocess
import sys

import pytest

RUN = ["memwarden", "run", "--quiet", "--"]


def test_other_peoples_sitecustomize_still_runs_once(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    probe = [sys.executable, "-c", "import sitecustomize as it; print(it.__file__)"]
    output = subprocess.check_output(RUN + RUN + probe, env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True)
    assert output == f"theirs\n{tmp_path}/sitecustomize.py\n"


def other_pythons():
    named = [shutil.which(f"python{version}", path=os.defpath) for version in ("2.7", "3.8", "3.9", "3.13")]
    return [*filter(None, named), *sorted(glob.glob(os.path.expanduser("~/.pyenv/versions/*/bin/python")))]


@pytest.mark.parametrize("python", other_pythons())
def test_any_python_runs_and_only_recent_ones_get_the_agent(python):
    probe = "import sys; print(('_memwarden_agent.startup.start' in sys.modules) == (sys.version_info >= (3, 10)))"
    done = subprocess.run([*RUN, python, "-c", probe], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_read_only_tmp_that_has_the_agents_folder_is_passed_over():
    subprocess.run([*RUN, "true"], check=True)
    frozen = ["unshare", "--mount", "sh", "-c", 'mount -o bind,ro /tmp /tmp && exec "$@"', "sh"]
    if subprocess.run([*frozen, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    probe = [sys.executable, "-c", "import sys; print(sys.modules['_memwarden_agent'].__file__)"]
    assert subprocess.check_output([*frozen, *RUN, *probe], env={"PATH": os.environ["PATH"]}).startswith(b"/dev/shm/")


@pytest.fixture(params=["installed", "not installed"])
def python(request):
    """The interpreter that the tests' environment was made from does not have memwarden."""
    return sys.executable if request.param == "installed" else sys._base_executable


SHOW = "import os, sys; print(repr(os.environ.get('PYTHONPATH')), sys.path, '_memwarden_agent' in sys.modules)"


def bare_and_watched(command, pythonpath, tmp_path, *options):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {} if pythonpath is None else {"PYTHONPATH": pythonpath}
    runs = (command, [*RUN[:-1], *options, "--", *command])
    return [subprocess.check_output(run, env=variables, cwd=tmp_path, text=True) for run in runs]


@pytest.mark.parametrize("pythonpath", [None, "", "a::b"])
def test_python_and_its_children_get_the_agent_and_see_their_own_pythonpath(python, pythonpath, tmp_path):
    source = f"""{SHOW}
import subprocess
sys.stdout.flush()
os.putenv("SET_NATIVELY", "kept")
child = [sys.executable, "-c", {SHOW!r} + "; print(os.environ.get('SET_NATIVELY'))"]
subprocess.run(child)
subprocess.run(child, env=os.environ | {{"PYTHONPATH": "c"}}, close_fds=False)
subprocess.run(["sh", "-c", "echo ${{PYTHONPATH-unset}}"])
late = [sys.executable, "-c", "import os; print(os.environ['LATE'])"]
subprocess.run(late, preexec_fn=lambda: os.putenv("LATE", "1"))
os.execv(child[0], child)
"""
    bare, watched = bare_and_watched([python, "-c", source], pythonpath, tmp_path)
    assert bare.count("] False") == 4 and watched == bare.replace("] False", "] True")


@pytest.mark.parametrize("options", [[], ["--diagnose"]])
@pytest.mark.parametrize("value", ["$PYTHONPATH:x", "x:$PYTHONPATH", "${PYTHONPATH:-.}", "${PYTHONPATH:+y:}x", "."])
def test_a_launch_script_builds_the_same_pythonpath(python, value, options, tmp_path):
    (tmp_path / "launch.sh").write_text(f'export PYTHONPATH={value}; exec "$@"')
    bare, watched = bare_and_watched(["sh", "launch.sh", python, "-c", SHOW], None, tmp_path, *options)
    assert watched == bare.replace("] False", f"] {python == sys.executable}")


def test_an_option_that_needs_the_agent_brings_it_through_a_shell(tmp_path):
    command = ["sh", "-c", '"$0" show.py', sys._base_executable]
    (tmp_path / "show.py").write_text("import sys; print('_memwarden_agent' in sys.modules)")
    assert bare_and_watched(command, None, tmp_path)[1] == "False\n"
    assert bare_and_watched(command, None, tmp_path, "--diagnose")[1] == "True\n"


LEAK = """
import threading, time
kept = []
def leak():
    for _ in range(130):
        kept.append(b"x" * (2 << 20))
        end = time.monotonic() + 0.06
        while time.monotonic() < end:
            pass
"""


@pytest.mark.parametrize("how", ["busy", "on a thread", "in a PID namespace"])
@pytest.mark.slow
def test_a_process_that_takes_no_steps_is_woken(watched, script, how):
    wrapper = ["unshare", "--pid", "--fork", "--mount-proc"] * (how == "in a PID namespace")
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a PID namespace")
    start = (
        "thread = threading.Thread(target=leak); thread.start(); thread.join()" if how == "on a thread" else "leak()"
    )
    cause = watched(wrapper + script(LEAK + start), "--diagnose").report["causes"][0]
    assert cause["holder"] == "kept" and "job.py" in cause["summary"]


@pytest.mark.slow
def test_where_no_thread_can_be_loaded_that_is_said(watched, script):
    done = watched(
        ["sh", "-c", 'rm "$MEMWARDEN_LINK/waker.so"; exec "$@"', "sh", *script(LEAK + "leak()")], "--diagnose"
    )
    assert done.returncode == 0 and any("can't be woken" in note for note in done.report["notes"])


def test_no_agent_leaves_the_environment_alone():
    assert subprocess.check_output([*RUN[:-1], "--no-agent", "--", "env"]) == subprocess.check_output(["env"])


def test_a_job_may_take_sigurg_for_itself():
    probe = "import signal; print(signal.signal(signal.SIGURG, print), signal.getsignal(signal.SIGURG))"
    assert subprocess.check_output([*RUN, sys.executable, "-c", probe]) == subprocess.check_output(
        [sys.executable, "-c", probe]
    )


@pytest.mark.slow
def test_two_optimizers_make_one_step(watched, script):
    source = """
        import torch
        optimizers = [kind([torch.zeros(2)], lr=0.1) for kind in (torch.optim.SGD, torch.optim.Adam)]
        for batch in torch.utils.data.DataLoader(range(23)):
            for optimizer in optimizers:
                optimizer.step()
    """
    report = watched(script(source)).report
    assert (report["steps"], report["total_steps"]) == (23, None)


@pytest.mark.slow
def test_steps_between_reports_are_all_counted(watched, script):
    source = """
        import torch
        first, second = [torch.optim.SGD([torch.zeros(2)], lr=0.1) for _ in range(2)]
        for _ in range(3000):
            first.step()
        for _ in range(1000):
            first.step()
            second.step()
    """
    assert watched(script(source)).report["steps"] == 4000


@pytest.mark.slow
def test_the_trainer_gives_its_last_step(watched, script):
    source = """
        import torch, transformers
        class Model(torch.nn.Linear):
            def forward(self, x):
                return (super().forward(x).sum(),)
        arguments = transformers.TrainingArguments(
            "out", num_train_epochs=2, per_device_train_batch_size=2, gradient_accumulation_steps=2, report_to=[],
            save_strategy="no", use_cpu=True,
        )
        transformers.Trainer(Model(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 28).train()
    """
    report = watched(script(source)).report
    assert (report["outcome"], report["steps"], report["total_steps"]) == ("completed", 14, 14)


@pytest.mark.slow
def test_lightning_gives_its_last_step(watched, script):
    source = """
        import lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(1))
            def training_step(self, batch):
                return self.weight.sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        trainer = lightning.Trainer(max_epochs=3, accumulate_grad_batches=2, logger=False, enable_checkpointing=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(range(9)))
    """
    report = watched(script(source)).report
    assert (report["outcome"], report["steps"], report["total_steps"]) == ("completed", 15, 15)
