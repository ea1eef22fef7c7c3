"""A restarted script draws what it drew before. No two processes, and no two jobs, draw the same."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from rescue_tools import entries, rescue

DRAWS = """
import json, multiprocessing, os, random, secrets, subprocess, sys, tempfile, uuid
import numpy as np

def draws():
    generators = [random, random.Random(), np.random, np.random.default_rng(), np.random.RandomState()]
    return [it.random() for it in generators]

def in_child(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(draws)

def fill_a_cache():
    return np.random.default_rng(), random.Random()

if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(draws()))
elif __name__ == "__main__":
    from memwarden import Guard
    if not os.path.exists("draws"):
        fill_a_cache()
    repeated = draws() + in_child("spawn") + in_child("spawn") + in_child("forkserver")
    # NumPy's own generator is the parent's after a fork.
    repeated += [it for index, it in enumerate(in_child("fork")) if index != 2]
    for _ in range(2):
        repeated += json.loads(subprocess.check_output([sys.executable, __file__, "child"]))
    fresh = [os.urandom(8).hex(), secrets.token_hex(), str(uuid.uuid4())]
    fresh += [random.SystemRandom().random(), tempfile.mktemp()]
    with open("draws", "a") as file:
        print(json.dumps({"repeated": repeated, "fresh": fresh, "hash": hash("word")}), file=file)
    with Guard(total_steps=4, save=lambda _: None, load=lambda _: None) as guard:
        for step in range(guard.steps_done, 4):
            if step in (0, 1):
                os.symlink("1", os.environ["MEMWARDEN_RESCUE_STATE"] + "/save")
            guard.step()
"""


def attempts(folder):
    return [json.loads(line) for line in (folder / "draws").read_text().splitlines()]


@pytest.fixture(autouse=True)
def _no_hash_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


@pytest.mark.slow
def test_unseeded_draws_repeat_in_every_process_and_in_a_later_command(tmp_path, script):
    command = script(DRAWS)
    assert rescue(tmp_path / "first", command, "--max-restarts", "1").returncode == 75
    shutil.move(tmp_path / "first", tmp_path / "moved")
    assert rescue(tmp_path / "moved", command).returncode == 0
    first, *later = attempts(tmp_path / "moved")
    assert len(later) == 2 and len(set(first["repeated"])) == len(first["repeated"]) == 34
    for attempt in later:
        assert (attempt["repeated"], attempt["hash"]) == (first["repeated"], first["hash"])
        assert not set(attempt["fresh"]) & set(first["fresh"])
    rescue(tmp_path / "moved", command, "--max-restarts", "0")
    assert not set(attempts(tmp_path / "moved")[-1]["repeated"]) & set(first["repeated"])


def test_tasks_of_an_array_draw_differently_and_the_users_hash_seed_stands(tmp_path, script, monkeypatch):
    command = script(DRAWS)
    for task in "12":
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        monkeypatch.setenv("PYTHONHASHSEED", task)
        rescue(tmp_path, command, "--max-restarts", "0")
    first, second = attempts(tmp_path)
    assert not set(first["repeated"]) & set(second["repeated"]) and first["hash"] != second["hash"]


def test_a_save_with_generator_states_in_place_of_seeds_is_resumed(tmp_path):
    shutil.copytree(Path(__file__).parent / "format-1-rng", tmp_path, dirs_exist_ok=True)
    done = rescue(tmp_path, [sys.executable, "draw.py"])
    assert [entry["step"] for entry in entries(done.report, "resumed")] == [1, 2]
    first, *later = (tmp_path / "draws.txt").read_text().splitlines()
    assert later == [first, first]
