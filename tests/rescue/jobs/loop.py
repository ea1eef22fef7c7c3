"""A loop with no framework, which leaks: loop.py STEPS KIB_A_STEP [SECONDS_A_STEP]. It logs each step's draw."""

import json
import os
import random
import sys
import time

from memwarden import Guard

total, leak = int(sys.argv[1]), int(sys.argv[2]) << 10
pause = float(sys.argv[3]) if len(sys.argv) > 3 else 0.02
random.seed(0)
state, kept = {"sum": 0.0}, []


def save(folder):
    (folder / "state.json").write_text(json.dumps(state))
    exec(os.environ.get("DURING_SAVE", ""))


def load(folder):
    state.update(json.loads((folder / "state.json").read_text()))


try:
    with open("steps.log", "a") as log, Guard(total_steps=total, save=save, load=load) as guard:
        for step in range(guard.steps_done + 1, total + 1):
            state["sum"] += random.random()
            kept.append(b"x" * leak)
            log.write(f"{step} {state['sum']}\n")
            exec(os.environ.get("DURING_STEP", ""))
            time.sleep(pause)
            guard.step()
finally:
    print("after training")
