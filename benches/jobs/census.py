"""Takes a census of a large process, and prints a table's rows."""

import resource
import time

from memwarden._agent import census
from transformers import GPT2LMHeadModel, Trainer  # noqa: F401

LIMIT = 4 << 30

records = [[index] for index in range(5_000_000)]
for name, stages in (("Quick", 1), ("Thorough", 2)):
    faults, started = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.thread_time()
    taken, _ = census.take("host", stages, int(0.015 * LIMIT))
    seconds = time.thread_time() - started
    touched = (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) * resource.getpagesize()
    print(f"| {name} | {taken['stages']} | {seconds:.3f} s | {touched / 2**20:.1f} MiB | {touched / LIMIT:.2%} |")
