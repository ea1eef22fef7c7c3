"""Workers' batches don't fit in a container's /dev/shm."""

import torch

images = torch.ones(1, 1_000_000).expand(1000, -1)
for _ in torch.utils.data.DataLoader(images, batch_size=8, num_workers=2):  # here
    pass
