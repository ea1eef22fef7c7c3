"""Failing jobs under real limits, each with its cause. `# here` marks the line that must be named."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest

JOBS = Path(__file__).with_name("jobs")
SMALL_SHM = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=16M tmpfs /dev/shm && exec "$@"', "sh"]


def case(name, limit, kind, holder=None, slow=False):
    return pytest.param(name, limit, kind, holder, id=name, marks=[pytest.mark.slow] * slow)


def assert_names(name, cause, kind, holder):
    marked = [
        number for number, line in enumerate((JOBS / f"{name}.py").read_text().splitlines(), 1) if "# here" in line
    ]
    assert cause["kind"] == kind
    assert holder is None or holder in cause["holder"]
    assert not marked or (Path(cause["file"] or "").name, cause["line"]) == (f"{name}.py", marked[0])


@pytest.mark.parametrize(
    ("name", "limit", "kind", "holder"),
    [
        case("open_figures", "500M", "retained_objects", "figs", slow=True),
        case("lingering_cycles", "380M", "reference_cycles", slow=True),
        case("cycled_batches", "260M", "retained_objects", "endless", slow=True),
        case("slow_consumer", "260M", "retained_objects", "prefetcher.ready"),
        case("cached_method", "260M", "retained_objects", "Document.length", slow=True),
        case("unclosed_connections", "300M", "native_growth"),
        case("forked_readers", "350M", "copy_on_write", "table"),
        case("small_records", "260M", "retained_objects", "history['loss']", slow=True),
        case("log_buffer", "260M", "retained_objects", "buffer", slow=True),
        case("concatenated", "300M", "retained_objects", "predictions", slow=True),
        case("filled_holes", "400M", "retained_objects", "kept", slow=True),
        case("loaded_whole", "400M", "too_large"),
        case("quick_spike", "800M", "spike"),
        case("address_space", "1G", "retained_objects", "seen", slow=True),
        case("open_files", "1G", "unknown"),
        case("kept_batches", "1G", "shared_memory", slow=True),
        case("loader_per_epoch", "800M", "too_many_processes", slow=True),
        case("pool_per_round", "300M", "too_many_processes", slow=True),
        case("summed_loss", "750M", "retained_graph", "running_loss", slow=True),
        case("hook_per_step", "700M", "retained_objects", "_forward_hooks", slow=True),
        case("spawned_worker", "1100M", "retained_objects", "Clips.decoded", slow=True),
    ],
)
def test_the_cause_is_named(watched, name, limit, kind, holder):
    # These kinds need two censuses of the running job. The others may be explained only by its death.
    awaits = "cause[" if kind in ("retained_objects", "retained_graph", "reference_cycles") else None
    report = watched([sys.executable, JOBS / f"{name}.py"], limit=limit, awaits=awaits).report
    assert_names(name, report["causes"][0], kind, holder)


@pytest.mark.slow
def test_two_causes_come_larger_first(watched):
    first, second = watched([sys.executable, JOBS / "two_causes.py"], limit="340M", awaits="cause[").report["causes"]
    assert_names("two_causes", first, "retained_objects", "outputs")
    assert (second["kind"], second["share"] < first["share"]) == ("native_growth", True)


MANY_PROCESSES = """
    import subprocess, time
    # So many are scanned only now and then.
    idle, kept = [subprocess.Popen(["sleep", "60"]) for _ in range(300)], []
    time.sleep(2)
    while True:
        kept.append(b"x" * (1 << 20))
        time.sleep(0.04)
"""


@pytest.mark.slow
def test_a_snapshot_never_pairs_a_new_reading_with_an_old_scan(watched, script):
    """The job's growth since the scan would pass for another program's."""
    done = watched(script(MANY_PROCESSES), limit="450M", awaits="cause[")
    facts = [json.loads(line)[1] for line in next(done.out.iterdir()).read_text().splitlines()]
    pairs = list(itertools.pairwise(fact["snapshot"] for fact in facts if "snapshot" in fact))
    assert not [(old, new) for old, new in pairs if new["own"] == old["own"] and new["used"] - old["used"] > 4 << 20]
    assert [(cause["kind"], cause["holder"]) for cause in done.report["causes"]] == [("retained_objects", "kept")]


@pytest.mark.slow
def test_a_full_dev_shm_is_explained():
    if subprocess.run([*SMALL_SHM, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    done = subprocess.run(
        [*SMALL_SHM, "memwarden", "run", sys.executable, JOBS / "small_shm.py"], capture_output=True, text=True
    )
    assert "cause[shared_memory]" in done.stderr
    assert "/dev/shm (16.0 MiB)" in done.stderr


TRAINING = """
    import hashlib, sys, time, torch
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1))
    optimizer, kept = torch.optim.Adam(model.parameters()), []
    for step in range(160):
        optimizer.zero_grad()
        output = model(torch.randn(64, 64))
        output.square().mean().backward()
        optimizer.step()
        kept.append(output.detach().repeat(4096, 1))
        time.sleep(float(sys.argv[1]))
    print(hashlib.sha256(b"".join(it.detach().numpy().tobytes() for it in model.parameters())).hexdigest())
"""


@pytest.mark.slow
def test_diagnose_names_a_leak_far_from_any_limit_and_changes_no_weight(watched, script):
    job = script(TRAINING)
    plain, diagnosed = watched([*job, "0"]), watched([*job, "0.05"], "--diagnose")
    assert plain.stdout == diagnosed.stdout != ""
    assert (diagnosed.report["alerts"], diagnosed.report["causes"][0]["holder"]) == ([], "kept")
    assert '"census"' not in next(plain.out.iterdir()).read_text()


def test_diagnose_finds_nothing_in_a_steady_job(watched, script):
    source = (
        "import time\nlarge = b'x' * (80 << 20)\nfor _ in range(70):\n    batch = b'x' * (9 << 20)\n    time.sleep(0.1)"
    )
    done = watched(script(source), "--diagnose")
    assert done.report["causes"] == []
    assert '"census"' in next(done.out.iterdir()).read_text()
