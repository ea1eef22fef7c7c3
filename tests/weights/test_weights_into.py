"""`load_into`."""

import pytest
import torch
from memwarden import Stats, load_into
from torch import nn

LEAST = 128 * 1024


def network(seed, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        model = nn.Sequential(nn.Embedding(3000, 96), nn.BatchNorm1d(96), nn.Linear(96, 3000))
    model[2].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    return model


def copies(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("absent", ["0.weight", "2.weight", None])
def test_a_model_is_filled_within_a_budget_smaller_than_a_tensor(device, dtype, absent, saved, assert_same):
    path = saved({name: tensor for name, tensor in copies(network(0)).items() if name != absent})
    model, stats = network(1, device).to(dtype), Stats()
    model[0].weight.note = "kept"
    before = model[0].weight.data_ptr()
    assert load_into(model, path, budget=LEAST, strict=True, stats=stats) == ([], [])
    assert_same(model.state_dict(), network(0).to(dtype).state_dict())
    assert model[2].weight is model[0].weight and model[0].weight.note == "kept"
    assert device == "meta" or model[0].weight.data_ptr() == before
    assert stats.max_memory_gb * 2**30 <= LEAST and stats.current_memory_gb == 0
    assert stats.total_param_num == 3000 * 97 + 96 * 4 + 1
    model(torch.arange(4)).sum().backward()
    assert model[0].weight.grad is not None and model[1].bias.grad is None


@pytest.mark.parametrize("budget", [LEAST, "3M", None])
def test_strided_tensors_and_other_dtypes_go_through_stages(budget, saved):
    torch.manual_seed(0)
    pairs = {
        "transposed": (torch.randn(700, 900), torch.zeros(900, 700).T),
        "long_rows": (torch.randn(3, 50_001), torch.zeros(50_001, 3, dtype=torch.bfloat16).T),
        "channels_last": (torch.randn(9, 8, 70, 71), torch.zeros(9, 8, 70, 71).to(memory_format=torch.channels_last)),
        "widened": (torch.arange(100_001, dtype=torch.int32), torch.zeros(100_001, dtype=torch.int64)),
        "fp8": (torch.randn(5000), torch.zeros(5000, dtype=torch.float8_e4m3fn)),
        "scalar": (torch.tensor(True), torch.tensor(0.0)),
        "empty": (torch.zeros(0, 3), torch.zeros(0, 3)),
    }
    model, stats = nn.Module(), Stats()
    for name, (_, target) in pairs.items():
        model.register_buffer(name, target)
    load_into(model, saved({name: pair[0] for name, pair in pairs.items()}), budget=budget, stats=stats)
    for name, (source, target) in pairs.items():
        assert torch.equal(target.double(), source.to(target.dtype).double()), name
    assert stats.total_memory_gb * 2**30 == sum(source.nbytes for source, _ in pairs.values())
    assert budget != LEAST or stats.max_memory_gb * 2**30 <= LEAST


def test_missing_and_unexpected_names_are_reported(saved, caplog):
    path, model = saved({"w": torch.ones(2, 2), "extra": torch.ones(1)}), nn.Linear(2, 2, device="meta")
    model.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="missing: 'weight', 'bias', 'table'; unexpected: 'extra', 'w'"):
        load_into(model, path, strict=True)
    report = load_into(model, path, rename=lambda name: name.replace("w", "weight"))
    assert (report.missing_keys, report.unexpected_keys) == (["bias", "table"], ["extra"])
    assert model.weight.sum() == 4 and "'bias', 'table'" in caplog.text


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_that_differ_in_the_file_are_untied_aloud(device, saved, assert_same, caplog):
    tensors, model = copies(network(0)), network(1, device)
    tensors["2.weight"][-1, -1] += 1
    load_into(model, saved(tensors))
    assert_same(model.state_dict(), tensors)
    assert "untying 2.weight from 0.weight" in caplog.text


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (torch.zeros(3, 2), r"shape \[2, 3\], and the model has \[3, 2\]"),
        (torch.zeros(2, 3, dtype=torch.int8), "would lose its meaning as the model's torch.int8"),
        (torch.zeros(2, 3).to_sparse(), "sparse"),
        (nn.UninitializedBuffer(), "UninitializedBuffer"),
    ],
    ids=["shape", "dtype", "sparse", "lazy"],
)
def test_a_tensor_that_does_not_fit_is_refused_before_anything_changes(target, cause, saved):
    model = nn.Module()
    model.register_buffer("a", torch.zeros(1))
    model.register_buffer("b", target)
    with pytest.raises(ValueError, match=f"model.safetensors: tensor 'b'.*{cause}"):
        load_into(model, saved({"a": torch.ones(1), "b": torch.ones(2, 3)}))
    assert model.a == 0


def test_freed_storage_and_a_tiny_budget_are_refused(saved):
    model = nn.Linear(8, 8)
    path = saved(model.state_dict())
    with pytest.raises(ValueError, match=f"the least that would do is {LEAST} bytes"):
        load_into(model, path, budget=LEAST - 1)
    model.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"'weight'.*freed"):
        load_into(model, path)


def test_autograd_notices_the_new_values(saved):
    model = nn.Linear(2, 2)
    loss = model(torch.ones(2, requires_grad=True)).sum()
    load_into(model, saved(nn.Linear(2, 2).state_dict()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
