"""steady.py PROCESSES SECONDS: holds 300 MiB and sleeps."""

import os
import sys
import time

ballast = b"x" * (300 << 20)
for _ in range(int(sys.argv[1]) - 1):
    os.posix_spawnp("sleep", ["sleep", sys.argv[2]], os.environ)
end = time.time() + int(sys.argv[2])
while time.time() < end:
    time.sleep(0.1)
