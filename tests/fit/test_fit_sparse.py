"""Sparse tensors on the device: products with them, and sizes that follow from their indices."""

import pytest

MIB = 1 << 20


@pytest.mark.parametrize("layout", ["graph", "graph.to_sparse_csr()"])
def test_a_graph_convolution_trains(fit, script, layout):
    job = f"""
import torch
edges = torch.stack([torch.arange(500_000) % 65_536, torch.arange(500_000) // 8])
graph = torch.sparse_coo_tensor(edges, torch.ones(500_000), (65_536, 65_536)).coalesce().cuda()
graph = {layout}
features = torch.empty(65_536, 1024, device="cuda", requires_grad=True)
for _ in range(3):
    torch.sparse.mm(graph, features).sum().backward()
    assert features.grad.shape == features.shape
    features.grad = None
"""
    answer = fit(script(job))
    assert answer["verdict"] == "fits", answer["reason"]
    # The features, the product and a gradient take 256 MiB each, and the dense graph would take 16 GiB.
    assert 3 * 256 * MIB < answer.device["peak_allocated_bytes"] < 7 * 256 * MIB
    assert any("cuSPARSE" in it for it in answer["assumed"])


def test_a_sparse_gradient_has_a_row_for_each_distinct_index(fit, script):
    job = """
import torch
table = torch.nn.Embedding(10_000, 256, sparse=True).cuda()
table((torch.arange(4000) % 300).cuda()).sum().backward()
known = table.weight.grad.coalesce()
assert known.values().shape == (300, 256) and known.indices().tolist() == [list(range(300))]
indices = torch.empty(1, 4000, dtype=torch.long, device="cuda")
unknown = torch.sparse_coo_tensor(indices, table.weight[:4000], (9000, 256))
assert unknown.coalesce().values().shape == (4000, 256)
"""
    answer = fit(script(job))
    assert answer["verdict"] == "fits", answer["reason"]


def test_a_product_of_two_sparse_matrices_is_refused_by_name(fit, script):
    answer = fit(script("import torch\ngraph = torch.eye(64).to_sparse_csr().cuda()\ngraph @ graph"))
    assert answer["verdict"] == "unknown" and "can't answer cusparse" in answer["reason"]
