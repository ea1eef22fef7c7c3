"""The GPU check's own jobs, through `run`, the agent and NVML, with PyTorch's real allocator on the stand-in."""

import sys

import kinds
import pytest

PYTHON = [sys.executable]
DEVICE_BYTES = 16 << 30


@pytest.fixture(autouse=True)
def _device(standin):
    standin(bytes=DEVICE_BYTES)


@pytest.mark.slow
@pytest.mark.parametrize("name", kinds.FAILING)
def test_each_kind_is_named(watched, name, monkeypatch):
    # These two rest on knowing whose process is whose, so they get the harder case.
    monkeypatch.setenv("MEMWARDEN_STANDIN_PID_OFFSET", str(10**7 * (name in ("neighbour", "stray_context"))))
    done = kinds.check_failing(watched, PYTHON, name)
    if name == "retained_objects":
        assert done.stderr.index("cause[retained_objects]") < done.stderr.index("Traceback")
    if name == "optimizer_state":
        (error,) = done.report["device_errors"]
        share = int(0.26 * DEVICE_BYTES) // 4 * 4
        assert error["roles"] == {"parameters": share, "gradients": share, "optimizer_state": share}


@pytest.mark.parametrize("name", kinds.HEALTHY)
@pytest.mark.slow
def test_healthy_jobs_raise_no_alarm(watched, name):
    done = kinds.check_healthy(watched, PYTHON, name)
    if name == "full_cache":
        assert done.report["allocators"]["cuda:0"]["peak_reserved_bytes"] > 0.8 * DEVICE_BYTES
        assert done.report["pools"][-1]["peak_bytes"] < 0.2 * DEVICE_BYTES


def test_a_caught_error_frees_all_that_it_would_have(watched, script):
    job = """
        import gc, torch
        gc.disable()
        def forward():
            hidden = (torch.ones(1 << 28, requires_grad=True, device="cuda") * 2).tanh()
            torch.empty(1 << 33, device="cuda")
        try:
            forward()
        except torch.OutOfMemoryError:
            pass
        print(torch.cuda.memory_allocated())
    """
    done = watched(script(job))
    assert done.stdout == "0\n" and "(hidden 1.00 GiB" in done.stderr


@pytest.mark.slow
def test_an_error_raised_from_c_is_left_as_it_was_and_the_locals_that_it_unwound_are_named(watched, script):
    job = """
        import ctypes, sys, torch
        def main():
            kept = torch.ones(1 << 20, device="cuda")
            text = b"CUDA out of memory. Tried to allocate 2.00 GiB."
            ctypes.pythonapi.PyErr_SetString(ctypes.py_object(torch.OutOfMemoryError), text)
        sys.excepthook = lambda kind, error, trace: print(kind is torch.OutOfMemoryError, error.args, vars(error))
        main()
    """
    done = watched(script(job))
    assert done.stdout == "True ('CUDA out of memory. Tried to allocate 2.00 GiB.',) {}\n"
    (cause,) = done.report["causes"]
    assert cause["line"] == 6 and "asked for 2.00 GiB" in cause["summary"] and "(kept 4.00 MiB)" in done.stderr


@pytest.mark.slow
def test_a_search_by_accelerate_gives_no_cause(watched, script):
    # Its decorator is loaded alone: the whole package takes seconds to import.
    job = """
        import importlib.util, sys, types, torch
        folder = importlib.util.find_spec("accelerate").submodule_search_locations[0]
        for name, path in {"accelerate": folder, "accelerate.utils": f"{folder}/utils"}.items():
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [path]
        from accelerate.utils.memory import find_executable_batch_size
        @find_executable_batch_size(starting_batch_size=80)
        def train(batch_size):
            return torch.empty(batch_size << 26, device="cuda").numel() >> 26
        print(train())
    """
    done = watched(script(job))
    assert int(done.stdout) < 64 and (done.report["alerts"], done.report["causes"]) == ([], [])
    assert done.report["device_errors"][0]["probing"]
