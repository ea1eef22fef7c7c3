"""All is well until one call takes everything."""

import time


def export():
    return b"x" * 2_000_000_000  # here


for _ in range(30):
    time.sleep(0.1)
export()
