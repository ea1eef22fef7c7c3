"""spike.py MEBIBYTES DELAY: makes one allocation, and prints how long it took."""

import sys
import time

time.sleep(1.5 + float(sys.argv[2]))
started = time.monotonic()
spike = b"x" * (int(sys.argv[1]) << 20)
print(time.monotonic() - started)
