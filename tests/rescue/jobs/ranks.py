"""A plain distributed loop: ranks.py STEPS. It leaks LEAK_KIB a step."""

import os
import sys
import time

import torch
import torch.distributed as dist
from memwarden import Guard

dist.init_process_group("gloo")
rank, total, kept, weights = dist.get_rank(), int(sys.argv[1]), [], torch.zeros(4)
torch.manual_seed(rank)


def save(folder):
    if rank == 0:
        torch.save(weights, folder / "weights.pt")


with Guard(total_steps=total, save=save, load=lambda folder: weights.copy_(torch.load(folder / "weights.pt"))) as guard:
    for step in range(guard.steps_done + 1, total + 1):
        update = torch.randn(4)
        dist.all_reduce(update)
        weights += update
        kept.append(b"x" * (int(os.environ.get("LEAK_KIB", "0")) << 10))
        if str(step) == os.environ.get("DIE_AT"):
            os.kill(os.getpid(), 9)
        time.sleep(0.04)
        guard.step()
print("weights", weights.tolist())
dist.destroy_process_group()
