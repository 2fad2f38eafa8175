"""Each upstream library's way of building an MoE layer, assembled from moekit's packages.

A pipeline takes tokens, weights and router logits, and returns its output. Those that drop slots say which.
"""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import moekit_permute as permute
import moekit_routing as routing
from moekit import reference
from moekit_gemm import gmm, grouped_mm
from moekit_reduce import reduce_fused
from testing.checks import assert_close

T, H, I, E, K = 45, 64, 32, 5, 2
IDLE, REMOTE, CAPACITY = 1, 3, 20  # an expert that no token chooses, one on another rank, and rows per bin


def swiglu(h):
    gate, up = h.chunk(2, dim=-1)
    return F.silu(gate) * up


def mlp(rows, gate_up, down, sizes):
    return gmm(swiglu(gmm(rows, gate_up, sizes, trans_b=True)), down, sizes, trans_b=True)


def megablocks_route(logits):
    weights, ids = routing.top_k(logits, K)
    bin_ids, indices = routing.sort(ids.flatten().int(), end_bit=3)
    counts = routing.histogram(ids.flatten().int(), E)
    return weights.flatten(), indices, bin_ids, routing.inclusive_cumsum(counts, 0), counts


def megablocks(x, gate_up, down, logits):
    weights, indices, bin_ids, bins, counts = megablocks_route(logits)
    y = mlp(permute.gather(x, indices, bin_ids, bins, K), gate_up, down, counts.long().cpu())
    return permute.scatter(y, indices, bin_ids, weights, bins, K)


def megablocks_padded(x, gate_up, down, logits):
    weights, indices, bin_ids, bins, counts = megablocks_route(logits)
    padded_counts = routing.round_up(counts, 32)
    padded_bins = routing.inclusive_cumsum(padded_counts, 0)
    y = mlp(permute.padded_gather(x, indices, bin_ids, bins, padded_bins, K), gate_up, down, padded_counts)
    return permute.padded_scatter(y, indices, bin_ids, weights, bins, padded_bins, K)


def megablocks_binned(x, gate_up, down, logits):
    weights, indices, _, bins, _ = megablocks_route(logits)
    rows = permute.binned_gather(x, indices, bins, CAPACITY, K)
    y = mlp(rows.flatten(0, 1), gate_up, down, torch.full((E,), CAPACITY))
    return permute.binned_scatter(y.view_as(rows), indices, weights, bins, K)


def triton_bench(x, gate_up, down, logits):
    data, gather, scatter = routing.routing(logits, K)
    offsets = routing.compute_metadata(data, T * K, 16).offs
    expert_of_row = torch.repeat_interleave(data.expt_hist)
    rows = permute.gather(x, gather.src_indx, expert_of_row, offsets[1:], K)
    y = grouped_mm(swiglu(grouped_mm(rows, gate_up.mT, offsets)), down.mT, offsets)
    return reduce_fused((y * data.gate_scal[:, None]).to(x.dtype), None, scatter.src_indx.view(T, K))


def tile_kernels(x, gate_up, down, logits):
    weights, ids = routing.top_k(logits, K)
    local_ids = ids.long().masked_fill(ids == REMOTE, -1)
    expert_of_row, _, _, row_of_slot, _, _, sizes, _ = routing.get_fused_mapping(local_ids, E, T * K + 16 * E, 16)
    y = mlp(permute.expand_to_fused(x, row_of_slot, expert_of_row), gate_up, down, sizes)
    return reduce_fused(y, weights, row_of_slot)


def over_capacity(ids):
    arrivals = F.one_hot(ids.flatten(), E).cumsum(0)
    return arrivals.gather(1, ids.view(-1, 1)).view(T, K) > CAPACITY


DROPS = {megablocks_binned: over_capacity, tile_kernels: lambda ids: ids == REMOTE}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("pipeline", [megablocks, megablocks_padded, megablocks_binned, triton_bench, tile_kernels])
def test_pipeline_matches_a_loop_over_experts(pipeline, dtype, device, family):
    x, dy = torch.randn(2, T, H).to(dtype)
    gate_up, down = (torch.randn(E, 2 * I, H) / H**0.5).to(dtype), (torch.randn(E, H, I) / I**0.5).to(dtype)
    logits = torch.randn(T, E).index_fill(1, torch.tensor(IDLE), -100)

    exact = [t.double().requires_grad_() for t in (x, gate_up, down, logits)]
    scores, ids = exact[3].topk(K)
    if pipeline in DROPS:
        ids = ids.masked_fill(DROPS[pipeline](ids), -1)
        assert (ids == -1).any()
    want = reference.experts(*exact[:3], ids, scores.softmax(-1))
    want.backward(dy.double())

    inputs = [t.to(device).requires_grad_() for t in (x, gate_up, down, logits)]
    got = pipeline(*inputs)
    got.backward(dy.to(device))

    assert_close(got, want, roundings=12)
    for tensor, twin in zip(inputs, exact, strict=True):
        assert_close(tensor.grad.to(dtype), twin.grad, roundings=12)


def unsynced_ops(x, logits, integer=int):
    """Every routing, permute and reduce op that promises not to wait for the device, and gradients through them."""
    x, logits, k, experts = x.detach().requires_grad_(), logits.detach().requires_grad_(), integer(K), integer(E)
    data, gather, _ = routing.routing(logits, k)
    tiles = routing.compute_metadata(data, integer(T * K), integer(16))
    weights, ids = routing.top_k(logits, k)
    bin_ids, indices = routing.sort(ids.flatten(), integer(3))
    counts = routing.histogram(bin_ids, experts)
    bins, padded_bins = (routing.inclusive_cumsum(n, 0) for n in (counts, routing.round_up(counts, integer(2))))
    rows, flat = permute.gather(x, indices, bin_ids, bins, k), weights.flatten()
    binned = permute.binned_gather(x, indices, bins, integer(CAPACITY), k)
    expert_of_row, _, _, row_of_slot, *_ = routing.get_fused_mapping(ids, experts, integer(0), integer(16), True)
    outs = [
        permute.scatter(rows, indices, bin_ids, flat, bins, k),
        permute.padded_scatter(F.pad(rows, (0, 0, 0, E)), indices, bin_ids, flat, bins, padded_bins, k),
        permute.binned_scatter(binned, indices, flat, bins, k),
        reduce_fused(permute.expand_to_fused(x, row_of_slot, expert_of_row), weights, row_of_slot),
    ]
    grads = torch.autograd.grad(sum(outs).square().sum() + data.gate_scal.square().sum(), (x, logits))
    return [t.detach() for t in (gather.src_indx, tiles.blocks, *outs, *grads)]


def test_numpy_integers_serve_as_ints(device):
    x, logits = torch.randn(T, H, device=device), torch.randn(T, E, device=device)
    assert all(map(torch.equal, unsynced_ops(x, logits, np.int64), unsynced_ops(x, logits)))


@pytest.mark.gpu
def test_captured_ops_replay_with_new_routing(device):
    x, logits, graph = torch.randn(T, H, device=device), torch.randn(T, E, device=device), torch.cuda.CUDAGraph()
    unsynced_ops(x, logits)
    with torch.cuda.graph(graph):  # any read back to the host would fail here
        captured = unsynced_ops(x, logits)
    logits.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, unsynced_ops(x, logits)))
