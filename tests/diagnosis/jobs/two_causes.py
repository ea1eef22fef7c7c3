"""A list and a C library both leak, the list faster."""

import ctypes
import time

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
weights = b"x" * 60_000_000
outputs = []
while True:
    outputs.append(b"x" * 600_000)  # here
    ctypes.memset(libc.malloc(400_000), 1, 400_000)
    time.sleep(0.08)
