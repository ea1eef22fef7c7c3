"""Loading weights onto a CUDA device."""

import pytest
import torch
from memwarden import Stats, load_into, load_weights
from safetensors.torch import save_file
from torch import nn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def network(device):
    with torch.device(device):
        model = nn.Sequential(nn.Embedding(20_000, 512), nn.LayerNorm(512), nn.Linear(512, 20_000))
    model[2].weight = model[0].weight
    return model


@pytest.fixture
def checkpoint(tmp_path):
    torch.manual_seed(0)
    tensors = {name: tensor.clone() for name, tensor in network("cpu").state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path, tensors


@pytest.mark.parametrize("device", ["cuda", "meta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("budget", [2**20, 2**28])
def test_a_model_is_filled_though_the_device_lags_behind_the_reads(checkpoint, device, dtype, budget):
    (path, tensors), model, stats = checkpoint, network(device).to(dtype), Stats()
    # Holds the copies back, so that a pinned buffer that was reused too soon would show.
    torch.cuda._sleep(1_000_000_000)
    assert load_into(model, path, device="cuda", budget=budget, stats=stats) == ([], [])
    assert torch.cuda.current_stream().query()
    for name, tensor in model.state_dict().items():
        assert tensor.is_cuda and torch.equal(tensor.cpu(), tensors[name].to(dtype)), name
    assert model[2].weight is model[0].weight and stats.max_memory_gb * 2**30 <= budget


def test_a_model_split_between_the_host_and_a_device_on_a_side_stream(checkpoint):
    (path, tensors), model = checkpoint, network(f"cuda:{torch.cuda.device_count() - 1}")
    model[1].cpu()
    torch.cuda.synchronize(model[0].weight.device)
    with torch.cuda.stream(torch.cuda.Stream(model[0].weight.device)):
        load_into(model, path, budget="4M")
    assert model[1].weight.is_cpu
    assert all(torch.equal(tensor.cpu(), tensors[name]) for name, tensor in model.state_dict().items())


def test_streamed_tensors_arrive_on_the_device(checkpoint):
    path, tensors = checkpoint
    found = dict(load_weights(path, device="cuda", budget="40M"))
    assert all(found[name].is_cuda and torch.equal(found[name].cpu(), tensor) for name, tensor in tensors.items())
