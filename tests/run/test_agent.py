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
    probe = "import sys; print(('_memwarden_agent.start' in sys.modules) == (sys.version_info >= (3, 10)))"
    done = subprocess.run([*RUN, python, "-c", probe], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_read_only_tmp_that_has_the_agents_folder_is_passed_over():
    subprocess.run([*RUN, "true"], check=True)
    frozen = ["unshare", "--mount", "sh", "-c", 'mount -o bind,ro /tmp /tmp && exec "$@"', "sh"]
    if subprocess.run([*frozen, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    probe = [sys.executable, "-c", "import sys; print(sys.modules['_memwarden_agent'].__file__)"]
    assert subprocess.check_output([*frozen, *RUN, *probe], env={"PATH": os.environ["PATH"]}).startswith(b"/dev/shm/")


def test_no_agent_leaves_the_environment_alone():
    assert subprocess.check_output([*RUN[:-1], "--no-agent", "--", "env"]) == subprocess.check_output(["env"])


def test_a_job_may_take_sigurg_for_itself():
    probe = "import signal; print(signal.signal(signal.SIGURG, print), signal.getsignal(signal.SIGURG))"
    assert subprocess.check_output([*RUN, sys.executable, "-c", probe]) == subprocess.check_output(
        [sys.executable, "-c", probe]
    )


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
