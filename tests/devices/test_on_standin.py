"""Device paths that differ from one job to another, with PyTorch's real CUDA code on the stand-in."""

import subprocess
import sys
import textwrap

import pytest

slow = pytest.mark.slow
GIB = 1 << 30
# Three steps, so that the agent has reported and the job is steady.
TRAINED = """
import atexit, json, os, sys, time, torch
atexit.register(time.sleep, 0.3)
model = torch.nn.Linear(1024, 1024).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def take(gibibytes):
    return torch.empty(int(gibibytes * 2**28), device="cuda")
def step(rows=8):
    model(torch.ones(rows, 1024, device="cuda")).tanh().sum().backward()
    optimizer.step()
    time.sleep(0.11)
def ask(request):
    os.makedirs(queue := f"{os.environ['MEMWARDEN_LINK']}/requests-{os.getpid()}", exist_ok=True)
    os.symlink(json.dumps(request), f"{queue}/0-test")
[step() for _ in range(3)]
"""


@pytest.fixture
def run(standin, watched, script):
    def run(source, *options, before=TRAINED, **devices):
        standin(**devices)
        done = watched(script(before + textwrap.dedent(source)), *options)
        assert not any("switched itself off" in note for note in done.report["notes"])
        return done

    return run


@pytest.mark.slow
def test_relief_waits_for_a_capture_to_end(run):
    source = """
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            take(1)
            ask({"relief": {"pool": "cuda:0"}})
            time.sleep(0.2)
            optimizer.step()
            sys.modules["_memwarden_agent.core.waker"].on_wake()
            print(len(os.listdir(f"{os.environ['MEMWARDEN_LINK']}/requests-{os.getpid()}")))
        step()
    """
    done = run(source, "--rescue")
    assert (done.returncode, done.stdout) == (0, "1\n")
    assert "relieved" in [entry["kind"] for entry in done.report["rescue"]]


def test_a_graphs_pool_is_no_free_cache(run):
    source = """
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            take(10).add_(1)
        step(), step()
        take(7)
    """
    done = run(source)
    assert done.report["causes"][0]["kind"] != "fragmentation" and "graphs' pools 10.0 GiB" in done.stderr


@slow
def test_a_model_that_trains_in_eval_mode_is_not_told_to_drop_its_gradients(run):
    cause = run("model.eval(); step(); step(); step(rows=3 << 20)").report["causes"][0]
    assert cause["kind"] == "spike" and "no_grad" not in cause["fix"]


@slow
@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_an_error_has_its_figures_under_each_allocator(run, monkeypatch, setting):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    (error,) = run("kept = take(4); take(13)").report["device_errors"]
    assert error["request_bytes"] == 13 * GIB and error["fatal"]
    assert 11 * GIB < error["free_bytes"] < 12 * GIB and 4 * GIB <= error["allocated_bytes"] < 4.2 * GIB


@slow
@pytest.mark.parametrize(
    "text",
    [
        "Triton Error [CUDA]: out of memory",
        "NCCL error\\nLast error:\\nCuda failure 2 'out of memory'",
        "NCCL error\\nLast error:\\nHIP failure 'out of memory'",
        "CUDA driver error: out of memory",
    ],
)
def test_another_librarys_error_is_a_device_error(run, text):
    assert len(run(f'raise RuntimeError("{text}")').report["device_errors"]) == 1


@slow
def test_a_fraction_is_known_under_the_asynchronous_allocator(run, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    report = run("torch.cuda.set_per_process_memory_fraction(0.25); take(5)").report
    assert "set_per_process_memory_fraction" in report["causes"][0]["fix"]


@slow
def test_a_replicas_error_is_one_error_with_its_figures_and_its_line(run):
    source = """
        class Greedy(torch.nn.Module):
            def forward(self, rows):
                return torch.empty(int(rows) << 28, device="cuda")
        torch.nn.parallel.parallel_apply([Greedy(), Greedy()], [(1,), (20,)], devices=[0, 1])
    """
    (error,) = run(source, count=2).report["device_errors"]
    assert (error["pool"], error["request_bytes"], error["fatal"]) == ("cuda:1", 20 * GIB, True)
    assert error["site"]["function"] == "forward"


@slow
def test_a_pluggable_allocator_leaves_the_agent_on(run, tmp_path):
    (tmp_path / "plain.c").write_text("""
        int cudaMalloc(void **, long), cudaFree(void *);
        void *take(long bytes) { void *block; cudaMalloc(&block, bytes); return block; }
        void give(void *block) { cudaFree(block); }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "plain.so", "plain.c"], cwd=tmp_path, check=True)
    plug = "torch.cuda.memory.change_current_allocator(torch.cuda.CUDAPluggableAllocator('./plain.so', 'take', 'give'))"
    source = 'kept = take(6); ask({"relief": {"pool": "cuda:0"}}); [step() for _ in range(20)]'
    report = run(source, "--rescue", before=f"import torch; {plug}{TRAINED}").report
    assert report["steps"] == 23 and report["pools"][-1]["peak_bytes"] > 6 * GIB


@pytest.mark.slow
def test_a_reading_under_mig_leaves_cuda_usable_in_a_fork(run, monkeypatch):
    """The stand-in has no partitions, so the fork is given a whole device."""
    source = """
        import os, memwarden, torch
        os.environ["CUDA_VISIBLE_DEVICES"] = "MIG-1"
        from memwarden._agent.devices.accelerator import accelerator
        print(accelerator().kind, flush=True)
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        if os.fork() == 0:
            print(torch.ones(1, device="cuda").device, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run(source, before="").stdout == "cuda\ncuda:0\n"


@slow
def test_a_leak_is_rescued_on_a_device_that_the_job_numbers_its_own_way(run):
    source = """
        import os, time
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        import memwarden, torch
        kept = []
        with memwarden.Guard(total_steps=150, save=lambda _: None, load=lambda _: None) as guard:
            for _ in range(guard.steps_done, 150):
                kept.append(torch.empty(32 << 20, device="cuda"))
                time.sleep(0.05)
                guard.step()
    """
    report = run(source, "--rescue", before="", count=2).report
    assert (report["outcome"], report["restarts"]) == ("completed", 1)
    assert {entry["pool"] for entry in report["rescue"] if entry["kind"] == "relieved"} == {"cuda:1"}


RANKS = """
import os, sys, time, torch, memwarden
import torch.distributed as dist, torch.distributed.fsdp
dist.init_process_group("nccl")
rank, kind = dist.get_rank(), sys.argv[1]
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1)).to(rank)
if kind == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank])
else:
    torch.cuda.set_device(rank)
    torch.distributed.fsdp.fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(0)
with memwarden.Guard(total_steps=40, save=lambda _: None, load=lambda _: None) as guard:
    for step in range(guard.steps_done, 40):
        model(torch.ones(4, 64, device=rank)).sum().backward()
        optimizer.step()
        if (step, rank) == (2, 1) and "MEMWARDEN_RESCUE_STATE" in os.environ:
            os.symlink("1", os.environ["MEMWARDEN_RESCUE_STATE"] + "/save")
        guard.step()
os.write(1, b"drawn %d %d\\n" % (rank, torch.cuda.default_generators[rank].get_offset()))
dist.destroy_process_group()
time.sleep(0.3)
"""


@slow
@pytest.mark.parametrize("kind", [pytest.param("ddp", marks=pytest.mark.exhaustive), "fsdp"])
def test_nccl_ranks_are_rescued_with_their_devices_random_state(standin, watched, script, kind):
    """The DDP job never calls `set_device`."""
    standin(count=2)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        script(RANKS)[1],
        kind,
    ]
    unbroken, done = subprocess.check_output(command, text=True), watched(command, "--rescue")
    assert (done.returncode, done.report["restarts"]) == (0, 1)
    drawn = [sorted(line for line in it.splitlines() if line.startswith("drawn")) for it in (unbroken, done.stdout)]
    assert drawn[0] == drawn[1] and len(drawn[0]) == 2 and not drawn[0][1].endswith(" 0")


@slow
def test_a_leak_beside_a_step_compiled_by_inductor_is_named(run):
    source = """
        model, kept = torch.compile(torch.nn.Sequential(model, torch.nn.GELU())), []
        while True:
            step()
            kept.append(take(0.25))
    """
    cause = run(source).report["causes"][0]
    assert (cause["kind"], cause["holder"]) == ("retained_objects", "kept")


@slow
def test_the_stand_in_itself_runs_what_training_needs_and_names_what_it_cannot(run):
    source = """
        images = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)).cuda()
        images(torch.ones(2, 3, 9, 9, device="cuda")).sum().backward()
        heads = torch.ones(2, 2, 128, 64, device="cuda", dtype=torch.half, requires_grad=True)
        torch.nn.functional.scaled_dot_product_attention(heads, heads, heads).sum().backward()
        torch.special.i0(take(0.001))
        print(torch.arange(3).pin_memory().cuda().tolist(), torch.backends.cudnn.enabled, flush=True)
        torch._cudnn_ctc_loss(torch.ones(4, 1, 3, device="cuda"), torch.ones(2).int(), [4], [2], 0, True, False)
    """
    done = run(source)
    assert (done.returncode, done.stdout) == (
        1,
        "[0, 1, 2] True\n",
    ) and "stand-in GPU can't answer cudnn" in done.stderr


@pytest.mark.slow
def test_an_error_in_a_frame_that_fell_back_to_eager_mode_is_explained_and_no_agent_code_is_traced(run):
    source = """
        import torch._dynamo.convert_frame as converter
        traced, convert = set(), converter.CatchErrorsWrapper.__call__
        def note(self, frame, *args):
            traced.add(frame.f_code.co_filename)
            return convert(self, frame, *args)
        converter.CatchErrorsWrapper.__call__ = note
        atexit.register(lambda: print(sys.argv[0] in traced, [it for it in traced if "_memwarden_agent" in it]))
        torch._dynamo.config.recompile_limit = 1
        batches = iter(torch.utils.data.DataLoader(range(9)))
        @torch.compile(backend="eager", dynamic=False)
        def nearest(queries):
            return (queries[:, None] - queries[None]).abs().sum(-1)
        @torch.compile(backend="eager")
        def outer(rows):
            next(batches)
            model.train()
            import colorsys
            return torch.empty(rows, 256, device="cuda")
        nearest(outer(8))
        nearest(outer(1 << 14))
    """
    done = run(source)
    assert done.stdout == "True []\n"
    assert done.report["device_errors"][0]["fatal"] and done.report["causes"][0]["source"].startswith("return (queries")
    assert done.report["causes"][0]["kind"] == "ineffective_setting" and "recompile_limit" in done.stderr


@pytest.mark.slow
def test_inference_is_given_no_advice_for_training_and_is_told_how_to_learn_more(run):
    source = """
        import torch
        with torch.no_grad():
            torch.nn.Linear(64, 1 << 16).cuda()(torch.ones(1 << 20, 64, device="cuda"))
    """
    fix = run(source, before="").report["causes"][0]["fix"]
    assert fix.startswith("give the model fewer or shorter inputs at a time; `memwarden fit -- ")


@pytest.mark.slow
def test_a_graph_that_a_sampler_sums_is_blamed_before_the_cache(run):
    source = """
        import torch
        model, total = torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.Tanh()).cuda().eval(), 0
        while True:
            total += model(torch.ones(4096, 64, device="cuda")).sum()
    """
    cause = run(source, before="", bytes=2 * GIB).report["causes"][0]
    assert (cause["kind"], cause["holder"]) == ("retained_graph", "total")


@slow
def test_inference_that_builds_a_graph_is_told_so(run):
    source = """
        import torch
        model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()) for _ in range(30)))
        model.cuda().eval()(torch.ones(1 << 19, 64, device="cuda"))
    """
    cause = run(source, before="", bytes=2 * GIB).report["causes"][0]
    assert cause["kind"] == "unused_graph" and "no_grad" in cause["fix"]
