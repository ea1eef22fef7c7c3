"""How long reports take on generated recordings: python benches/report.py [--nodes N] [--node-days D] [--runs N]

Uses the `memwarden` on PATH, which should be a release build. Files are read from a warm page cache.
"""

import argparse
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "views"))
from recordings import Recording, lost_peaks, month


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(title, folder, runs):
    page, seconds, cpu_before = folder.with_suffix(".html"), [], cpu_seconds()
    for _ in range(runs):
        began = time.perf_counter()
        subprocess.run(["memwarden", "report", folder, "--html", page], check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - began)
    recorded = sum(file.stat().st_size for file in folder.iterdir())
    print(
        f"{title}: {recorded / 1e6:.0f} MB read in {statistics.median(seconds):.2f} s "
        f"({min(seconds):.2f}-{max(seconds):.2f}, {runs} runs), "
        f"{(cpu_seconds() - cpu_before) / runs:.2f} s of CPU a run, page {page.stat().st_size / 1e6:.2f} MB"
    )
    return page.read_text()


def write_cluster(folder, nodes, days):
    """Nodes share one body of samples, and differ in name, ranks, clock and ending. The middle one is killed."""
    folder.mkdir()
    template, _ = month(days, devices=0)
    template.events = [event for event in template.events if not {"start", "limit", "process"} & set(event[1])]
    body = (template.save(folder.with_name("body")) / "0.jsonl").read_text()
    for number in range(nodes):
        head, _ = month(0, devices=0, node=f"node{number}", first_rank=8 * number, world=8 * nodes)
        head.events[0][1]["start"]["unix_time"] += 97 * (number % 13)
        for index, (_, fact) in enumerate(head.events[2:10]):
            fact["process"]["pid"] = 100 + index
        tail = Recording()
        tail.events, tail.now = [], template.now
        tail.killed(exit_code=1) if number == nodes // 2 else tail.raises(600, lost_peer=True)
        (folder / f"{number}.jsonl").write_text(head.text() + body + tail.text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=128)
    parser.add_argument("--node-days", type=float, default=30)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        recording, spikes = month()
        page = measure("30 days, 64 processes, 8 devices", recording.end().save(Path(scratch, "month")), options.runs)
        print(f"  spikes on the page: {len(spikes) - len(lost_peaks(page, spikes))} of {len(spikes)}")

        cluster = Path(scratch, "cluster")
        write_cluster(cluster, options.nodes, options.node_days)
        page = measure(
            f"{options.nodes} nodes, {options.node_days:g} days and 64 processes each", cluster, options.runs
        )
        print(" ", re.search("<h1>(.*?)</h1>", page)[1])


if __name__ == "__main__":
    main()
