"""A rescued trainer sees the same batches, and ends with the same weights, as one that never stopped."""

import subprocess

import pytest
from rescue_tools import entries, job, rescue

slow = pytest.mark.slow
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True, "save_total_limit": 1}
PERSISTENT = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}
LIGHTNING_PERSISTENT = {"num_workers": 2, "persistent_workers": True}

# An epoch is 10 batches. Every dataset but the stream is augmented at random, and every model has dropout.
TRAINER = {
    "everything": {
        "stops": [4, 9],
        "patience": 3,
        "settings": {**BY_EPOCH, **PERSISTENT, "gradient_accumulation_steps": 3, "num_train_epochs": 6},
    },
    "no_workers": {"stops": [1, 10, 19]},
    "workers": {"stops": [1, 14, 20], "settings": {"dataloader_num_workers": 2}},
    "accumulation": {"stops": [3, 6], "settings": {"gradient_accumulation_steps": 3}},
    "awkward_settings": {
        "stops": [13],
        "settings": {
            **{"save_only_model": True, "ignore_data_skip": True, "eval_on_start": True},
            **{"save_strategy": "steps", "save_steps": 4, "eval_strategy": "steps", "eval_steps": 13},
        },
    },
    "stream": {"stops": [7], "stream": True, "settings": {"max_steps": 20}},
}
LIGHTNING = {
    "everything": {
        "stops": [4, 9],
        "patience": 3,
        "loading": LIGHTNING_PERSISTENT,
        "settings": {"accumulate_grad_batches": 3, "max_epochs": 6},
    },
    "no_workers": {"stops": [1, 10, 19], "decay": "epoch"},
    "workers": {"stops": [1, 14, 20], "loading": {"num_workers": 2}},
    "accumulation": {"stops": [3, 6], "settings": {"accumulate_grad_batches": 3}},
    "awkward_settings": {"stops": [3, 16], "settings": {"val_check_interval": 3, "max_steps": 27, "max_epochs": -1}},
    "stream": {"stops": [7], "stream": True, "settings": {"max_steps": 20}},
}
CASES = [
    pytest.param(script, case, id=f"{script}-{name}", marks=[] if name == "everything" else [slow])
    for script, cases in (("with_trainer", TRAINER), ("with_lightning", LIGHTNING))
    for name, case in cases.items()
]


def bare(folder, command):
    folder.mkdir()
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return folder


def checkpoints(folder):
    return sorted(str(path.relative_to(folder)) for path in [*folder.glob("output/*"), *folder.rglob("*.ckpt")])


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("script", "case"), CASES)
def test_a_rescued_job_is_the_same_job(tmp_path, script, case):
    unbroken, rescued = bare(tmp_path / "bare", job(script, case)), tmp_path / "rescued"
    done = rescue(rescued, job(script, case))
    assert done.returncode == 0
    assert [entry["step"] for entry in entries(done.report, "saved")] == case["stops"]
    assert (done.report["outcome"], done.report["restarts"]) == ("completed", len(case["stops"]))
    assert (rescued / "trained-0.log").read_text() == (unbroken / "trained-0.log").read_text()
    assert checkpoints(rescued) == checkpoints(unbroken)
    assert not (rescued / "out/saves").exists()
    assert "code before training runs again" in done.stderr and "starts afresh" in done.stderr
    assert ("may differ" in done.stderr) == ("stream" in case)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("script", "workers"),
    [
        pytest.param("with_trainer", {"settings": {"dataloader_num_workers": 2}}, marks=slow),
        ("with_lightning", {"loading": LIGHTNING_PERSISTENT}),
    ],
)
def test_sigterm_to_every_process_gets_a_save(tmp_path, script, workers):
    command = job(script, {"sigterm": 13, **workers})
    unbroken, rescued = bare(tmp_path / "bare", command), tmp_path / "rescued"
    stopped = rescue(rescued, command)
    assert (stopped.returncode, stopped.report["outcome"]) == (75, "rescued")
    assert "finished" not in (rescued / "trained-0.log").read_text()
    assert rescue(rescued, command).returncode == 0
    assert (rescued / "trained-0.log").read_text() == (unbroken / "trained-0.log").read_text()
