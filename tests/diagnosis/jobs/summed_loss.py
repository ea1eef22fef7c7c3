"""The running loss is summed as a tensor. Backward has freed the activations, but the nodes stay."""

import time

import torch

torch.set_num_threads(1)
weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.0)
running_loss = 0
while True:
    loss = weight
    for _ in range(1500):
        loss = loss.sin()
    loss.sum().backward()
    optimizer.step()
    running_loss += loss.sum()  # here
    time.sleep(0.05)
