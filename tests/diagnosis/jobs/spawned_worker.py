"""A spawned worker's data set keeps what it reads, in a class attribute."""

import time
from typing import ClassVar

import torch


class Clips(torch.utils.data.IterableDataset):
    decoded: ClassVar = []

    def __iter__(self):
        while True:
            self.decoded.append(b"x" * 2_000_000)  # here
            yield 0


if __name__ == "__main__":
    for _ in torch.utils.data.DataLoader(Clips(), num_workers=1, multiprocessing_context="spawn"):
        time.sleep(0.08)
