"""What a rehearsed job finds around it, and comparing one answer with another."""

import json
import subprocess
import sys

import pytest


def test_nvidia_smi_shows_the_named_devices_and_what_the_job_holds(fit, script):
    job = script("""
        import os, subprocess, torch
        held = torch.empty(1 << 28, device="cuda:1")
        for words in (
            "--query-gpu=index,name,compute_cap,memory.total --format=csv -i 1",
            "--query-gpu memory.used --format=csv,noheader,nounits",
            "-q -d Memory | grep -A4 GPU | grep Free | wc -l",
            f"--query-compute-apps=pid --format=csv,noheader | grep -c {os.getpid()}",
            "-L | cut -c-19",
            "| awk '{print length}' | sort -u | xargs",
        ):
            subprocess.run(f"nvidia-smi {words}", shell=True, check=True)
    """)
    answer = fit(job, gpu="2xL4")
    # No kernel has run, so the context has 76% of its 236 MiB.
    expected = "index, name, compute_cap, memory.total [MiB]\n1, NVIDIA L4, 8.9, 22491 MiB\n0\n1203\n2\n1\n"
    assert f"{expected}GPU 0: NVIDIA L4 (U\nGPU 1: NVIDIA L4 (U\n0 91\n" in answer.output


@pytest.mark.parametrize(("words", "count"), [("8xH100", 8), ("a100-80gb:2", 2), ("4 x RTX A6000", 4), ("rtx 4070", 1)])
def test_a_gpus_name_may_have_a_count(fit, words, count):
    assert f"\n{count}\n" in fit(["sh", "-c", "nvidia-smi -L | wc -l"], gpu=words).output


@pytest.mark.parametrize("is_piped", [True, False])
def test_each_rehearsal_of_a_search_reads_all_of_the_input(fit, tmp_path, is_piped):
    job = [sys.executable, "-c", "import sys; assert len(sys.stdin.readlines()) == 300_000", "{}"]
    (tmp_path / "rows").write_text(text := "a row\n" * 300_000)
    with open(tmp_path / "rows") as file:
        given = {"input": text} if is_piped else {"stdin": file}
        assert fit(job, "--search", "1..4", gpu=None, **given)["largest"] == 4


def test_input_that_the_job_does_not_read_is_left_for_the_shell():
    loop = "seq 3 | while read number; do memwarden fit true > /dev/null 2>&1; echo $number; done"
    assert subprocess.check_output(["sh", "-c", loop], text=True) == "1\n2\n3\n"


@pytest.mark.slow
def test_a_baseline_shows_what_grew_and_fails_a_job_that_grew_too_much(fit, training, tmp_path):
    (tmp_path / "before.json").write_text(json.dumps(fit([*training, "--batch-size", "32"])), encoding="utf-16")
    words = ["memwarden", "fit", "--gpu", "t4", "--baseline", "before.json", "--max-increase", "25%", "--", *training]
    grown = subprocess.run([*words, "--batch-size", "64"], cwd=tmp_path, capture_output=True, text=True)
    assert grown.stdout.startswith("memwarden: fits, but has grown") and "headroom" not in grown.stdout
    line = next(it for it in grown.stdout.splitlines() if "over --max-increase" in it)
    assert grown.returncode == 1 and "cuda:0 needs" in line and "more than the baseline's" in line and " +" in line
    same = fit([*training, "--batch-size", "32"], *words[4:8])
    assert same["verdict"] == "fits" and same["baseline"][1]["bill"] == []


@pytest.mark.parametrize(
    ("contents", "options", "words"),
    [
        ("", [], "is not an answer from"),
        ('{"outcome": "completed"}', [], "is not an answer from"),
        ('{"format": 1, "verdict": "unknown", "pools": [{}]}', [], "has no verdict"),
        ('{"format": 1, "verdict": "fits", "gpu": "h100", "pools": [{}]}', [], "is for h100"),
        ("", ["--max-increase", "5"], "such as 5%"),
    ],
)
def test_a_bad_baseline_is_refused_before_any_rehearsal(tmp_path, contents, options, words):
    (tmp_path / "before.json").write_text(contents)
    command = ["memwarden", "fit", "--gpu", "t4", "--baseline", "before.json", *options, "echo", "ran"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and words in done.stderr and "ran" not in done.stderr.split()
