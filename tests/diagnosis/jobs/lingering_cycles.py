"""Cycles live long enough to reach the oldest generation, which a large program collects rarely."""

import collections
import time


class Plot:
    def __init__(self):
        self.pixels = b"x" * 1_200_000  # here
        self.parts = [[self] for _ in range(150)]


program = [[] for _ in range(200_000)]
recent = collections.deque(maxlen=45)
while True:
    recent.append(Plot())
    time.sleep(0.08)
