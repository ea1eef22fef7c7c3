"""What lies outside PyTorch's allocator, and the range that a need has for it."""

import json
import sys
from pathlib import Path

import pytest

MIB, GIB = 1 << 20, 1 << 30
TESTS = Path(__file__).parents[1]
# Its input and its output take 784 MiB each. In half precision, tensor cores need a copy of both.
CONVOLUTION = """
import torch
layer = torch.nn.Conv2d(64, 64, 3, padding=1, bias=False).cuda().half()
layer(torch.empty(128, 64, 224, 224, device="cuda", dtype=torch.half))
"""


def printed(answer, label):
    return json.loads(answer.output.partition(label)[2].splitlines()[0])


def test_a_need_whose_range_holds_the_limit_is_too_close_to_call(fit, script):
    job = script("import torch\ntorch.empty(900 << 20, dtype=torch.uint8, device='cuda')")
    answer = fit(job, "--gpu-memory", "1G")
    low, high = answer.device["range_bytes"]
    assert low < answer.device["need_bytes"] < GIB < high
    assert answer["verdict"] == "unknown"
    assert "too close to call" in answer["reason"]
    assert f"be {(high - GIB) / MIB:.1f} MiB short" in answer["reason"]


@pytest.mark.slow
def test_cudnn_takes_its_workspace_where_there_is_room_and_does_without_where_there_is_none(fit, script):
    roomy, tight = (fit(script(CONVOLUTION), "--gpu-memory", size, gpu="a100-40gb") for size in ("8G", "2500M"))
    assert roomy.device["peak_allocated_bytes"] == pytest.approx(4 * 784 * MIB, rel=0.01)
    assert not any("cuDNN" in it for it in roomy["assumed"])
    assert tight["verdict"] == "fits"
    assert any("slower engines" in it for it in tight["covered"])


def test_a_build_with_no_kernels_for_the_device_does_not_fit(fit, script):
    answer = fit(script("import torch\ntorch.ones(1, device='cuda')"), gpu="p100")
    assert answer["verdict"] == "does_not_fit"
    assert "has no kernels for the Tesla P100" in answer["reason"]


@pytest.mark.slow
def test_eight_h100s_are_charged_what_real_ones_are_reported_to_take(fit):
    answer = fit(["torchrun", "--nproc-per-node=8", TESTS / "gpu/assumed_figures.py"], gpu="h100")
    figures = printed(answer, "figures:")
    assert answer["verdict"] == "fits"
    assert figures["start"] == pytest.approx(522, abs=3)
    assert 1490 <= figures["start"] + figures["first kernels"] + figures["first group"] <= 1530
    assert figures["second group"] == pytest.approx(532, abs=10)
    assert figures["all-to-all"] == 7 * 32 * 12
    assert figures["graphs"] > 100


@pytest.mark.slow
def test_groups_that_are_bound_to_a_device_take_their_buffers_unused(fit, script):
    job = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl", "tcp://localhost:1", rank=0, world_size=2, device_id=torch.device("cuda", 0))
        free = torch.cuda.mem_get_info()[0]
        dist.new_group()
        print("taken:", free - torch.cuda.mem_get_info()[0] >> 20)
    """
    assert printed(fit(script(job), gpu="2xH100"), "taken:") == 204


@pytest.mark.parametrize(
    ("gpu", "every"),
    [
        pytest.param("l4", 12, marks=pytest.mark.slow),
        *(
            pytest.param(it, 1, marks=[pytest.mark.slow, pytest.mark.exhaustive])
            for it in ("t4", "a100-80gb", "a10", "l4", "h100", "b200", "rtx5090")
        ),
    ],
)
def test_pytorchs_operator_samples_work_or_are_refused_by_name(fit, gpu, every):
    answer = fit([sys.executable, TESTS / "fit/jobs/operator_samples.py", str(every)], gpu=gpu)
    outcomes = printed(answer, "outcomes:")
    assert outcomes["failed"] == {}
    assert len(outcomes["worked"]) * every > 600


@pytest.mark.slow
def test_the_buffers_of_a_gathers_root_are_not_taken_for_other_ranks_contexts(fit, script):
    job = """
        import os, torch, torch.distributed as dist
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        dist.init_process_group("nccl")
        own = torch.ones(1 << 18, device="cuda")
        dist.gather(own, [own.clone() for _ in range(8)] if rank == 0 else None)
    """
    root, other = fit(["torchrun", "--nproc-per-node=8", script(job)[1]], gpu="h100")["pools"][1:3]
    assert root["need_bytes"] - other["need_bytes"] == pytest.approx((7 * 320 - 64) * MIB, abs=40 * MIB)


@pytest.mark.slow
def test_each_rank_that_touches_the_first_device_leaves_a_context_there(fit, script):
    job = """
        import os, torch
        torch.cuda.synchronize()
        torch.empty(1, device=f"cuda:{os.environ['RANK']}")
    """
    first, other = fit(["torchrun", "--nproc-per-node=8", script(job)[1]], gpu="h100")["pools"][1:3]
    assert 7 * 520 * MIB < first["need_bytes"] - other["need_bytes"] < 7 * 690 * MIB
