"""A job with a leak and no dependencies. It ends by itself, at about 350 MiB.

memwarden run --limit 360M -- python examples/leaky_job.py
"""

import os
import time


class Evaluator:
    def __init__(self) -> None:
        self.samples: list[bytes] = []

    def score(self, batch: bytes) -> float:
        self.samples.append(batch)
        return batch.count(0) / len(batch)


evaluator = Evaluator()
for step in range(1, 171):
    score = evaluator.score(os.urandom(2 << 20))
    if step % 30 == 0:
        print(f"step {step}: score {score:.5f}", flush=True)
    time.sleep(0.1)
