"""What is kept goes into free holes of the heap, so only the peaks show it, as each step's needs spill over."""

import time

BLOCK = 100_000
holes = [(b"x" * BLOCK, b"x" * 600 + bytes(index % 2)) for index in range(2800)]
pins = [pin for _, pin in holes]
del holes
kept = []
while True:
    kept.extend(b"x" * BLOCK for _ in range(12))  # here
    temporaries = [b"x" * BLOCK for _ in range(2600)]
    time.sleep(0.05)
    del temporaries
    time.sleep(0.1)
