"""Every kernel, at the tiles that real sizes select."""

import pytest
import torch

import moekit_routing as routing

SIGMOID = {"score": "sigmoid", "bias": torch.empty(256), "groups": 8, "top_groups": 4}


@pytest.mark.parametrize("N, E", [(8, 8), (1000, 512), (32768, 128), (131072, 128), (2**20, 4096)])
def test_plan(N, E, binaries):
    routing.plan(torch.empty(N, dtype=torch.int64), E)


@pytest.mark.parametrize(
    "T, E, k, dtype, options",
    [
        (1, 128, 8, torch.float16, {}),
        (64, 128, 8, torch.bfloat16, {}),
        (65536, 128, 8, torch.bfloat16, {"normalize": False}),
        (8192, 8, 2, torch.float32, {}),
        (8192, 1500, 8, torch.float16, {}),
        (8192, 4096, 20, torch.float32, {}),
        (1, 256, 8, torch.float32, SIGMOID),
        (8192, 256, 8, torch.bfloat16, SIGMOID),
        (8192, 384, 6, torch.float32, {"score": "sqrtsoftplus", "bias": torch.empty(384)}),
        (8192, 160, 6, torch.float32, {"normalize": False, "groups": 8, "top_groups": 3, "group_score": "max"}),
        (8192, 256, 6, torch.float32, {"ids": torch.empty(8192, 6, dtype=torch.int64)}),
    ],
)
def test_route(T, E, k, dtype, options, binaries):
    weights, _, _ = routing.route(torch.empty(T, E, dtype=dtype, requires_grad=True), k, **options)
    weights.sum().backward()


def test_top_k(binaries):
    routing.top_k(torch.empty(16384, 512, dtype=torch.bfloat16), 10)


@pytest.mark.parametrize("T, E", [(3, 128), (8192, 1500)])
def test_triton_bench(T, E, binaries):
    data, _, _ = routing.routing(torch.empty(T, E, dtype=torch.float16, requires_grad=True), 8)
    data.gate_scal.sum().backward()
    routing.compute_metadata(data, 8 * T, 128)


def test_megablocks_and_tile_kernels(binaries):
    ids = torch.empty(16384, 6, dtype=torch.int64)
    routing.sort(ids.flatten(), 11)
    routing.histogram(ids.flatten(), 128)
    routing.get_fused_mapping(ids, 32, 0, 128, force_no_sync=True)


def test_batch_sizes_share_a_few_kernels(binaries):
    logits = torch.empty(5000, 128, dtype=torch.bfloat16)
    for T in range(1, 5001):
        routing.route(logits[:T], 8)
    assert len(binaries) <= 8
