"""Host readings and the print helpers."""

import gc
import json
import os
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import memwarden
import pytest

MIB = 2**20
FIVE_LINES = (
    r"CPU Usage: \d+\.\d%\nTotal Memory: (\d+\.\d\d) GB\nAvailable Memory: (\d+\.\d\d) GB\n"
    r"Used Memory: (\d+\.\d\d) GB\nMemory Usage: \d+\.\d%\n"
)


def output(command, **kwargs):
    return subprocess.check_output(command, text=True, **kwargs)


def test_the_limit_is_the_cgroups_and_use_follows_the_job(capped, script):
    job = """
        import json, memwarden
        before = memwarden.get_ram_usage()
        kept = b"x" * (300 << 20)
        print(json.dumps([before, memwarden.get_ram_usage()]))
        memwarden.print_cpu_memory_info()
    """
    first, rest = output([*capped("600M"), *script(job)]).split("\n", 1)
    before, after = json.loads(first)
    assert after == {"ratio": after["used"] / (600 * MIB), "used": after["used"], "total": 600 * MIB}
    assert after["used"] - before["used"] == pytest.approx(300 * MIB, rel=0.03)
    total, available, used = map(float, re.fullmatch(FIVE_LINES, rest).groups())
    assert (total, available + used) == (0.59, pytest.approx(0.59, abs=0.011))


def test_a_forked_worker_reads_its_own_limit_even_after_closing_every_file(capped, script):
    job = f"""
        import os, pathlib, memwarden
        memwarden.get_ram_usage()
        if os.fork() == 0:
            os.closerange(3, 256)
            mine = [open(__file__) for _ in range(30)]
            pathlib.Path("{capped("200M")[-1]}/cgroup.procs").write_text("0")
            print(memwarden.get_ram_usage()["total"] >> 20, all(file.read() for file in mine))
        else:
            os.wait()
            print(memwarden.get_ram_usage()["total"] >> 20)
    """
    assert output([*capped("600M"), *script(job)]) == "200 True\n600\n"


def test_threads_read_at_once():
    with ThreadPoolExecutor(8) as pool:
        readings = list(pool.map(lambda _: (memwarden.get_ram_usage(), memwarden.get_vram_usage()), range(400)))
    assert all(0 < ram["used"] <= ram["total"] and isinstance(vram, list) for ram, vram in readings)


def test_without_any_framework(script):
    job = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "transformers", "lightning", "pytorch_lightning"]))
        from memwarden import *
        assert get_ram_usage()["total"] > 0
        assert peak_device_memory() == {"peak_memory_allocated_bytes": None, "peak_memory_reserved_bytes": None}
        reset_peak_device_memory(), empty_cache(), GarbageCollectionCallback(gc_steps=1), print_device_mem_info()
        for statement in ("from memwarden import MemoryWarningCallback", "import memwarden.lightning"):
            try:
                exec(statement)
            except ImportError as error:
                print(error)
    """
    assert re.fullmatch(FIVE_LINES + ".*pip install transformers\n.*pip install lightning\n", output(script(job)))


def test_importing_and_reading_import_no_framework(script):
    job = """
        import sys, memwarden
        memwarden.get_ram_usage(), memwarden.get_vram_usage(), memwarden.empty_cache(), memwarden.Guard()
        print({"torch", "transformers", "lightning", "numpy"} & set(sys.modules))
    """
    assert output(script(job)) == "set()\n"


@pytest.mark.parametrize(
    ("environment", "speaks"),
    [
        ({}, True),
        ({"RANK": "1"}, False),
        ({"RANK": "0", "SLURM_PROCID": "1"}, True),
        ({"RANK": "8", "LOCAL_RANK": "0"}, False),
        ({"SLURM_PROCID": "3"}, False),
        ({"OMPI_COMM_WORLD_RANK": "1"}, False),
        ({"LOCAL_RANK": "0", "NODE_RANK": "1"}, False),
        ({"RANK": "-1"}, True),
    ],
)
def test_only_global_rank_zero_prints(environment, speaks):
    job = "import memwarden; memwarden.print_cpu_memory_info(); memwarden.print_device_mem_info()"
    assert len(output([sys.executable, "-c", job], env={**os.environ, **environment}).splitlines()) == 10 * speaks


def test_empty_cache_collects_cycles():
    class Loop:
        def __init__(self):
            self.me = self

    gc.collect()
    alive = weakref.ref(Loop())
    assert alive() is not None
    memwarden.empty_cache()
    assert alive() is None


def test_empty_cache_returns_freed_heap(capped, script):
    job = """
        import memwarden
        pieces = [b"x" * (60_000 + n % 2) for n in range(4000)]
        pins = pieces[::50]
        del pieces
        before = memwarden.get_ram_usage()["used"]
        memwarden.empty_cache()
        print((before - memwarden.get_ram_usage()["used"]) >> 20)
    """
    assert int(output([*capped("600M"), *script(job)])) > 180
