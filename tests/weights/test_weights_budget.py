"""What `load_weights` holds, by its own count and by the kernel's."""

import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from memwarden import Stats, load_weights

MIB = 2**20
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
def test_a_refusal_names_the_least_budget_and_that_one_works(dtype, saved, layers):
    path, stats = saved(layers | {"large": torch.ones(MIB)}), Stats()
    with pytest.raises(ValueError, match='too small for tensor "large"') as refusal:
        load_weights(path, budget="1M", dtype=dtype, stats=stats)
    assert stats.total_memory_gb == 0
    least = int(re.search(r"would do is (\d+) bytes", str(refusal.value))[1])
    with pytest.raises(ValueError, match="too small"):
        load_weights(path, budget=least - 1, dtype=dtype)
    assert len(dict(load_weights(path, budget=least, dtype=dtype, stats=stats))) == 25
    assert stats.max_memory_gb * 2**30 == least


@pytest.mark.parametrize("budget", [MIB, 2 * MIB, 5 * MIB, None])
@pytest.mark.parametrize("framework", ["pt", "np"])
def test_memory_is_never_reused_while_any_view_of_it_lives(budget, framework, saved, layers):
    kept = {}
    for name, tensor in load_weights(saved(layers), budget=budget, framework=framework):
        assert (tensor == int(name[-2:])).all()
        if int(name[-2:]) % 3 == 0:
            kept[name] = tensor[5:7, 1]
    assert {name: view.tolist() for name, view in kept.items()} == {f"layer{n:02}": [n, n] for n in range(0, 24, 3)}


def test_stats_add_up_over_loads_beside_the_callers_own(saved, layers):
    path, stats = saved(layers), Stats()
    stats.mem_add(2**30)
    for _ in range(2):
        for _ in load_weights(path, budget=MIB, stats=stats):
            assert stats.current_memory_gb == 1 + 1 / 1024
    assert (stats.current_memory_gb, stats.max_memory_gb, stats.total_memory_gb) == (1, 1 + 1 / 1024, 1 + 48 / 1024)
    assert stats.total_param_num == 48 * 512 * 512 and stats.load_time_sec > 0


@pytest.fixture
def uneven(saved):
    sizes = [3, 20, 1, 7, 0.1, 7, 12, 2.5, 0.01, 16] * 3
    return saved({f"t{n:02}": torch.ones(int(size * MIB) // 4) for n, size in enumerate(sizes)})


@linux
@pytest.mark.parametrize(
    ("budget", "options", "body"),
    [(32, "", "pass"), (20, "", "del tensor"), (16, "dtype='f16'", "pass"), (64, "map=lambda _, t: t.copy()", "pass")],
)
def test_the_kernel_agrees_that_the_budget_is_kept(budget, options, body, uneven, script):
    command = script(f"""
        import json, memwarden
        def kib(field):
            return int(next(line for line in open("/proc/self/status") if line.startswith(field)).split()[1])
        stats = memwarden.Stats()
        tensors = memwarden.load_weights({str(uneven)!r}, budget="{budget}M", framework="np", stats=stats, {options})
        before = kib("RssAnon")
        for name, tensor in tensors:
            {body}
        grew = kib("VmHWM") - kib("RssFile") - before
        print(json.dumps([grew / 1024, stats.measured_memory_gb * 1024, stats.max_memory_gb * 1024]))
    """)
    high_water, measured, counted = json.loads(subprocess.check_output(command))
    assert counted <= budget
    assert 0 < measured <= budget * 1.05
    assert budget / 2 < high_water <= budget * 1.05


@linux
@pytest.mark.parametrize("leave", ["break", "raise"])
def test_leaving_early_frees_threads_files_and_memory(leave, uneven):
    def holdings():
        anonymous = int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])
        return len(os.listdir("/proc/self/fd")), anonymous * 1024

    def fail(name, tensor):
        raise KeyError(name)

    stats, (files, memory) = Stats(), holdings()
    if leave == "break":
        for _ in load_weights(uneven, stats=stats):
            break
    else:
        with pytest.raises(KeyError, match="t00"):
            list(load_weights(uneven, map=fail, stats=stats))
    # Each reader and the meter hold a file for as long as they live.
    assert holdings()[0] == files and holdings()[1] < memory + 8 * MIB
    assert stats.current_memory_gb == 0 and stats.max_memory_gb * 1024 > 32


@linux
def test_a_forked_child_is_refused_and_the_parent_goes_on(saved, layers):
    tensors = load_weights(saved(layers), budget="2M", stats=Stats())
    next(tensors)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        try:
            list(tensors)
        except RuntimeError as error:
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert len(list(tensors)) == 23


def test_the_default_budget_is_a_share_of_the_true_limit(uneven, script, capped):
    command = script(f"""
        import memwarden
        print(sum(1 for _ in memwarden.load_weights({str(uneven)!r}, framework="np")))
    """)
    assert subprocess.check_output([*capped("100M"), *command], text=True) == "30\n"
    shared = os.environ | {"LOCAL_WORLD_SIZE": "8"}
    refused = subprocess.run([*capped("100M"), *command], env=shared, capture_output=True, text=True)
    assert re.search("cgroup.*shared among 8 local ranks.*too small", refused.stderr)


def test_a_kept_tensor_does_not_hold_the_huge_page_that_it_shared(saved, script, capped):
    path = saved({f"t{n:03}": torch.full((2**16,), float(n)) for n in range(400)})
    limit = capped("400M")
    command = script(f"""
        import memwarden, numpy
        def charged():
            stat = dict(line.split() for line in open("{limit[-1]}/memory.stat"))
            return int(open("{limit[-1]}/memory.usage_in_bytes").read()) - int(stat["cache"])
        before = charged()
        kept = list(memwarden.load_weights({str(path)!r}, framework="np"))[3::8]
        assert all((tensor == int(name[1:])).all() for name, tensor in kept)
        print(charged() - before)
    """)
    assert int(subprocess.check_output([*limit, *command])) < 50 * 2**18 + 8 * MIB
