"""What the agent loads, an agent that starts late, and its queue of requests."""

import json
import os
import socket
import subprocess
import tempfile

import pytest


@pytest.mark.slow
def test_a_frameworks_file_is_loaded_only_with_the_framework(watched, script):
    source = """
        import importlib.util, sys
        def show():
            print([name.rpartition(".")[2] for name in sys.modules if "_agent.frameworks." in name])
        importlib.util.find_spec("transformers")
        show()
        import torch
        show()
    """
    # PyTorch imports tqdm.
    assert watched(script(source)).stdout == "[]\n['pytorch', 'progress_bars']\n"


@pytest.fixture
def messages_of(script):
    """Runs a job whose first argument is a link directory, and gives what its agent sent there."""

    def run(source, **variables):
        with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.bind(f"{directory}/socket")
            channel.settimeout(0.1)
            messages = []
            with subprocess.Popen([*script(source), directory], env=os.environ | variables) as job:
                while True:
                    ended = job.poll() is not None
                    try:
                        messages += json.loads(channel.recv(1 << 18))["payload"].items()
                    except TimeoutError:
                        if ended:
                            break
            assert job.returncode == 0
            return messages

    return run


@pytest.mark.slow
def test_a_late_agent_hooks_once_takes_no_signal_and_is_silent_when_detached(messages_of):
    source = """
        import signal, sys, torch
        from memwarden._agent import api
        optimizer = torch.optim.SGD([torch.zeros(2)], lr=0.1)
        for steps in (3, 5):
            api.attach(sys.argv[1], api.STEPS, api.EVIDENCE)
            for _ in range(steps):
                optimizer.step()
            api.stop_counting()
            api.detach()
            for _ in range(100):
                optimizer.step()
        assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL
        assert not hasattr(torch.utils.data.dataloader._BaseDataLoaderIter.__next__.__wrapped__, "__wrapped__")
    """
    steps = [body["step"] for kind, body in messages_of(source) if kind == "progress"]
    assert steps[-1] == max(steps) == 5 and steps[steps.index(3) + 1] == 1


@pytest.mark.parametrize("log", ["1", "off"])
def test_a_late_census_walks_earlier_modules_and_the_log_explains_it(messages_of, tmp_path, log):
    (tmp_path / "earlier.py").write_text("kept = bytearray(8 << 20)")
    source = """
        import json, os, sys, earlier
        from memwarden._agent import api
        from memwarden._agent.core import link
        api.attach(sys.argv[1], api.EVIDENCE)
        os.mkdir(queue := f"{sys.argv[1]}/requests-{os.getpid()}")
        os.symlink(json.dumps({"census": {"pool": "host", "stages": 1, "max_bytes": 10**8}}), f"{queue}/1-1")
        os.symlink(json.dumps({"relief": {"pool": "host"}}), f"{queue}/0-2")
        api.start_counting(None)(1)
        link.guarded(lambda: 1 / 0)()
    """
    messages = messages_of(source, MEMWARDEN_LOG=log)
    assert [kind for kind, _ in messages if kind in ("rescue", "census")] == ["rescue", "census"]
    largest = dict(messages)["census"]["census"]["nodes"][0]
    assert (largest["scope"], largest["label"]) == ("earlier", "kept")
    logged = "\n".join(body for kind, body in messages if kind == "log")
    if log == "off":
        assert not logged
    else:
        assert "served {'census'" in logged and dict(messages)["fault"].startswith("ZeroDivisionError at core/link.py:")
