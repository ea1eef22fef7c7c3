"""Trains a small network for as many steps as the benchmark asks, and answers with what they cost."""

import os
import socket
import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 256))
optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(1024, 256)

# An optimizer's own hooks run before the global ones, so these two enclose the agent's, with caches as cold as ever.
marks: list[int] = []
optimizer.register_step_post_hook(lambda *_: marks.append(time.thread_time_ns()))
register_optimizer_step_post_hook(lambda *_: marks.append(time.thread_time_ns()))

with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(os.environ["BENCH_SOCKET"])
    channel = connection.makefile("rw", buffering=1)
    print(os.getpid(), file=channel, flush=True)
    for line in channel:
        marks.clear()
        started = time.process_time()
        for _ in range(int(line)):
            optimizer.zero_grad()
            (model(batch) - batch).square().mean().backward()
            optimizer.step()
        print(time.process_time() - started, (sum(marks[1::2]) - sum(marks[::2])) / 1e9, file=channel, flush=True)
