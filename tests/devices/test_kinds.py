"""The GPU check's own jobs, through `run`, the agent and the NVML binding, on a simulated device."""

import importlib.util
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PYTHON = [sys.executable, HERE / "simulated_gpu.py"]
_spec = importlib.util.spec_from_file_location("kinds", HERE.parent / "gpu" / "kinds.py")
kinds = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(kinds)


@pytest.fixture(autouse=True)
def _device(driver):
    driver.add(0.25)


@pytest.mark.parametrize("name", kinds.FAILING)
def test_each_kind_is_named(watched, name, monkeypatch):
    # These two rest on knowing whose process is whose, so they get the harder case.
    monkeypatch.setenv("SIMULATED_PID_OFFSET", str(10**7 * (name in ("neighbour", "stray_context"))))
    done = kinds.check_failing(watched, PYTHON, name)
    if name == "retained_objects":
        assert done.stderr.index("cause[retained_objects]") < done.stderr.index("Traceback")
    if name == "optimizer_state":
        (error,) = done.report["device_errors"]
        share = int(0.26 * 2**28) // 4 * 4
        assert error["roles"] == {"parameters": share, "gradients": share, "optimizer_state": share + 4}


@pytest.mark.parametrize("name", kinds.HEALTHY)
def test_healthy_jobs_raise_no_alarm(watched, name):
    done = kinds.check_healthy(watched, PYTHON, name)
    if name == "full_cache":
        assert done.report["allocators"]["cuda:0"]["peak_reserved_bytes"] > 0.8 * 2**28
        assert done.report["pools"][-1]["peak_bytes"] < 0.2 * 2**28


def test_a_caught_error_frees_all_that_it_would_have(watched, script):
    job = """
        import gc, torch
        gc.disable()
        def forward():
            hidden = (torch.ones(1 << 20, requires_grad=True) * 2).tanh()
            torch.empty(1 << 27)
        try:
            forward()
        except torch.OutOfMemoryError:
            pass
        print(torch.cuda.memory_allocated())
    """
    done = watched([*PYTHON, script(job)[1]])
    assert done.stdout == "0\n" and "`hidden`" in done.report["causes"][0]["summary"]


def test_an_error_raised_from_c_is_left_as_it_was_and_the_locals_that_it_unwound_are_named(watched, script):
    job = """
        import ctypes, sys, torch
        def main():
            kept = torch.ones(1 << 20)
            text = b"CUDA out of memory. Tried to allocate 2.00 GiB."
            ctypes.pythonapi.PyErr_SetString(ctypes.py_object(torch.OutOfMemoryError), text)
        sys.excepthook = lambda kind, error, trace: print(kind is torch.OutOfMemoryError, error.args, vars(error))
        main()
    """
    done = watched([*PYTHON, script(job)[1]])
    assert done.stdout == "True ('CUDA out of memory. Tried to allocate 2.00 GiB.',) {}\n"
    (cause,) = done.report["causes"]
    assert cause["line"] == 6 and "asked for 2.00 GiB" in cause["summary"] and "`kept` 4.00 MiB" in cause["summary"]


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
            return torch.empty(batch_size << 20).numel() >> 20
        print(train())
    """
    done = watched([*PYTHON, script(job)[1]])
    assert int(done.stdout) < 64 and (done.report["alerts"], done.report["causes"]) == ([], [])
    assert done.report["device_errors"][0]["probing"]
