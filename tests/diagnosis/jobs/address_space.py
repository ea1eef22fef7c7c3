"""A leak under `ulimit -v` ends in MemoryError."""

import resource
import time

resource.setrlimit(resource.RLIMIT_AS, (200 << 20, 200 << 20))
seen = {}
while True:
    seen[len(seen)] = b"x" * 1_200_000  # here
    time.sleep(0.08)
