"""Each tensor from a worker keeps a file descriptor, and the loop keeps the tensors."""

import resource

import torch

resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
indices = []
for batch in torch.utils.data.DataLoader(range(100_000), num_workers=1):  # here
    indices.append(batch)
