"""A hook is registered at every step and never removed, and its closure holds that step's features."""

import time

import torch

torch.set_num_threads(1)
model = torch.nn.Linear(4, 4)


def watch(features):
    model.register_forward_hook(lambda *_: features.shape and None)


while True:
    watch(torch.ones(400_000))  # here
    time.sleep(0.08)
