"""What watching costs, beside psrecord, TraceML and memray where they are installed.

    python benches/overhead.py [supervisor] [start] [training] [census] [spike]

Each part prints a Markdown table. Costs are CPU time, which a busy machine disturbs less than wall time.
"""

import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

SCRATCH = Path(tempfile.mkdtemp(prefix="memwarden-bench-"))
RUN = ["memwarden", "run", "--quiet", "--out", str(SCRATCH / "out")]
SETTLE_S, MEASURE_S = 8, 30

STEADY = """
import os, sys, time
ballast = b"x" * (300 << 20)
for _ in range(int(sys.argv[1]) - 1):
    if os.fork() == 0:
        os.execvp("sleep", ["sleep", sys.argv[2]])
end = time.time() + int(sys.argv[2])
while time.time() < end:
    time.sleep(0.1)
"""
TRAINING = """
import statistics, time, torch
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256))
optimizer, batch, costs = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(256, 256), []
for _ in range(1500):
    started = time.thread_time()
    optimizer.zero_grad()
    (model(batch) - batch).square().mean().backward()
    optimizer.step()
    costs.append(time.thread_time() - started)
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
started = time.thread_time()
for _ in range(200_000):
    for hook in hooks.values():
        hook(optimizer, (), {})
print("RESULT", statistics.median(costs), (time.thread_time() - started) / 200_000)
"""
CENSUS = """
import resource, time, torch
from transformers import GPT2LMHeadModel, Trainer
from memwarden.agent import census
records = [[index] for index in range(5_000_000)]
for stages in (1, 2):
    faults, started = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.thread_time()
    taken, _ = census.take("host", stages, int(0.015 * (4 << 30)))
    seconds = time.thread_time() - started
    touched = (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) * resource.getpagesize()
    print(f"| {stages} | {taken['stages']} | {seconds:.3f} s | {touched / 2**20:.1f} MiB | {touched / (4 << 30):.2%} |")
"""
SPIKE = """
import sys, time
time.sleep(1.5 + float(sys.argv[2]))
started = time.monotonic()
spike = b"x" * (int(sys.argv[1]) << 20)
print(time.monotonic() - started)
"""


def script(name: str, source: str) -> list[str]:
    (SCRATCH / name).write_text(source)
    return [sys.executable, str(SCRATCH / name)]


def cpu_s(processes: list[psutil.Process]) -> float:
    """From the scheduler's nanosecond counts: clock ticks are too coarse for a tenth of a percent."""
    tasks = [task for process in processes for task in Path(f"/proc/{process.pid}/task").iterdir()]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def supervisor() -> None:
    """All cases run at once; the jobs only sleep."""
    job, life = script("steady.py", STEADY), str(SETTLE_S + MEASURE_S + 8)
    cases = {f"memwarden, {count} processes": [*RUN, "--", *job, str(count), life] for count in (10, 100, 1000)}
    cases["memwarden, 10 processes at 95% of `--limit`"] = [*RUN, "--limit", "322M", "--", *job, "10", life]
    if shutil.which("psrecord"):
        log = ["--log", str(SCRATCH / "psrecord.log"), "--include-children", "--interval", "1"]
        cases["psrecord each second, 10 processes"] = ["psrecord", " ".join([*job, "10", life]), *log]
    runs = {name: psutil.Popen(command, stdout=subprocess.DEVNULL) for name, command in cases.items()}
    time.sleep(SETTLE_S)
    own = {
        name: [run, *(it for it in run.children() if it.cmdline()[0] == "signal-witness")] for name, run in runs.items()
    }
    before = {name: cpu_s(processes) for name, processes in own.items()}
    time.sleep(MEASURE_S)
    print("| Watcher | Share of one core | Private memory | Resident, with code |\n|---|---|---|---|")
    for name, processes in own.items():
        memory = [process.memory_info() for process in processes]
        private, resident = (
            sum(it.rss - it.shared for it in memory),
            memory[0].rss + sum(it.rss - it.shared for it in memory[1:]),
        )
        share = (cpu_s(processes) - before[name]) / MEASURE_S
        print(f"| {name} | {share:.3%} | {private / 1e6:.1f} MB | {resident / 1e6:.1f} MB |")
    for run in runs.values():
        run.wait()


def start() -> None:
    print("| Command | Bare | Added by memwarden |\n|---|---|---|")
    for command in (["true"], [sys.executable, "-c", "pass"]):
        times: list[list[float]] = [[], []]
        for _ in range(60):
            for prefix, taken in zip(([], [*RUN, "--"]), times, strict=True):
                started = time.perf_counter()
                subprocess.run(prefix + command, check=True)
                taken.append(1000 * (time.perf_counter() - started))
        bare, watched = map(statistics.median, times)
        print(f"| `{Path(command[0]).name}` | {bare:.1f} ms | {watched - bare:.1f} ms |")


def training() -> None:
    job = script("training.py", TRAINING)
    cases = {
        "bare": job,
        "memwarden": [*RUN, "--", *job],
        "psrecord": ["psrecord", " ".join(job), "--log", str(SCRATCH / "log"), "--include-children", "--interval", "1"],
        "TraceML": ["traceml", "run", job[1]],
        "memray": ["memray", "run", "--quiet", "--force", "--output", str(SCRATCH / "memray.bin"), job[1]],
    }
    print("| Under | CPU a step | Of that, optimizer hooks | CPU of the whole run |\n|---|---|---|---|")
    for name, command in cases.items():
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        done = shutil.which(command[0]) and subprocess.run(command, capture_output=True, text=True, cwd=SCRATCH)
        if not done or "RESULT" not in done.stdout:
            print(f"| {name} | did not run | | |")
            continue
        step, hooks = map(float, done.stdout.split("RESULT")[1].split()[:2])
        whole = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        print(f"| {name} | {step * 1e3:.2f} ms | {hooks * 1e6:.2f} µs ({hooks / step:.3%}) | {whole:.1f} s |")


def census() -> None:
    print("| Stages asked | Finished | Pause (CPU) | Memory | Of a 4 GiB limit |\n|---|---|---|---|---|", flush=True)
    subprocess.run(script("census.py", CENSUS), check=True)


def spike() -> None:
    """Each spike takes all the headroom under a declared limit, which stands for the kill."""
    print("| Headroom | Time to fill it | Line caught |\n|---|---|---|")
    for mebibytes in (32, 64, 128, 256, 512):
        caught, lasted = 0, []
        for trial in range(5):
            out = SCRATCH / f"spike-{mebibytes}-{trial}"
            command = ["memwarden", "run", "--quiet", "--out", str(out), "--limit", f"{mebibytes + 5}M", "--"]
            lasted.append(
                float(
                    subprocess.check_output([*command, *script("spike.py", SPIKE), str(mebibytes), str(trial * 0.037)])
                )
            )
            facts = [json.loads(line)[1] for line in next(out.iterdir()).read_text().splitlines()]
            sites = [rise["site"] for fact in facts if "trace" in fact for rise in fact["trace"]["at_peak"]]
            caught += any(site and site["line"] == 5 for site in sites)
        print(f"| {mebibytes} MiB | {1000 * statistics.median(lasted):.0f} ms | {caught} of 5 |")


PARTS: dict[str, Callable[[], None]] = {part.__name__: part for part in (supervisor, start, training, census, spike)}

if __name__ == "__main__":
    try:
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
            print(flush=True)
    finally:
        shutil.rmtree(SCRATCH)
