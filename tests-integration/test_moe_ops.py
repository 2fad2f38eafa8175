"""What the ops of routing, permute and reduce all promise, tried on each of them, forward and backward."""

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import moekit_permute as permute
import moekit_routing as routing
from moekit_reduce import reduce_fused

E, K, H = 8, 2, 40


def batch(T, device):
    """Every tensor that some op takes, for T tokens, by the name that `OPS` gives it."""
    ids = torch.randint(E, (T, K), dtype=torch.int32)
    plan, mapping = routing.plan(ids, E), routing.get_fused_mapping(ids, E, T * K + 3 * E, 4)
    tensors = {
        "logits": torch.randn(T, E).requires_grad_(),
        "bias": torch.randn(E),
        "x": torch.randn(T, H).requires_grad_(),
        "x_sf": torch.rand(T, 2),
        "weights": torch.rand(T, K).requires_grad_(),
        "rows": torch.randn(T * K, H).requires_grad_(),
        "padded": torch.randn(T * K + 3 * E, H).requires_grad_(),
        "binned": torch.randn(E, 3, H).requires_grad_(),
        "scales": torch.rand(T * K + 3 * E).requires_grad_(),
        "ids": ids,
        "counts": plan.counts,
        "indices": plan.slot_of_row,
        "bin_ids": ids.flatten()[plan.slot_of_row],
        "bins": plan.offsets[1:].clone(),
        "padded_bins": mapping.expert_end,
        "row_of_slot": mapping.token_topk_to_pos,
        "owners": mapping.pos_to_expert,
    }
    return {name: t.detach().to(device).requires_grad_(t.requires_grad) for name, t in tensors.items()}


def triton_bench(logits):
    data, gather, scatter = routing.routing(logits, K)
    tiles = routing.compute_metadata(data, logits.shape[0] * K, 4)
    return data.gate_scal, gather.src_indx, scatter.src_indx, tiles.offs, tiles.blocks


OPS = {
    "top_k": lambda logits: routing.top_k(logits, K),
    "route": lambda logits, bias: routing.route(logits, K, score="sigmoid", bias=bias, scale=2.5, groups=2),
    "plan": lambda ids: routing.plan(ids, E),
    "reduce_fused": lambda padded, weights, row_of_slot: reduce_fused(padded, weights, row_of_slot),
    "expand_to_fused": lambda x, row_of_slot, owners: permute.expand_to_fused(x, row_of_slot, owners),
    "top_k of ids": lambda logits, ids: routing.top_k(logits.mT.contiguous().mT, K, normalize=False, ids=ids.long()),
    "routing": triton_bench,
    "sort": lambda ids: routing.sort(ids.flatten(), 3),
    "histogram": lambda ids: routing.histogram(ids.flatten(), E),
    "cumsums": lambda counts: routing.exclusive_cumsum(routing.round_up(counts, 4), 0),
    "get_fused_mapping": lambda ids: routing.get_fused_mapping(ids, E, 0, 4, force_no_sync=True),
    "reduce_fused with scales": lambda padded, scales, row_of_slot: reduce_fused((padded, scales), None, row_of_slot),
    "reduce_fused into out": lambda padded, row_of_slot, x: reduce_fused(
        padded.detach(), None, row_of_slot, out=x.detach().clone()
    ),
    "expand_to_fused_with_sf": lambda x, x_sf, row_of_slot, owners: permute.expand_to_fused_with_sf(
        (x.detach(), x_sf), 32, row_of_slot, owners, True
    ),
    "gather": lambda x, indices, bin_ids, bins: permute.gather(x, indices, bin_ids, bins, K),
    "scatter": lambda rows, indices, bin_ids, weights, bins: permute.scatter(
        rows, indices, bin_ids, weights.flatten(), bins, K
    ),
    "padded_scatter": lambda padded, indices, bin_ids, weights, bins, padded_bins: permute.padded_scatter(
        padded, indices, bin_ids, weights.flatten(), bins, padded_bins, K
    ),
    "binned_gather": lambda x, indices, bins: permute.binned_gather(x, indices, bins, 3, K),
    "binned_scatter": lambda binned, indices, weights, bins: permute.binned_scatter(
        binned, indices, weights.flatten(), bins, K
    ),
}


def arguments(op, tensors):
    return [tensors[name] for name in op.__code__.co_varnames[: op.__code__.co_argcount]]


def results(op, args):
    """The op's outputs, and then the gradients of a function of them."""
    outputs = tree_leaves(op(*args))
    if not outputs[0].requires_grad:
        return outputs
    return [*outputs, *torch.autograd.grad(outputs[0], [t for t in args if t.requires_grad], outputs[0].detach().cos())]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def assert_compiles_once(op, device, backend, wrap=lambda op: op):
    torch.compiler.reset()
    compiled = torch.compile(wrap(op), backend=backend, fullgraph=True, dynamic=True)
    for T, stance in (11, "default"), (5, "fail_on_recompile"), (70, "fail_on_recompile"):
        args = arguments(op, batch(T, device))
        with torch.compiler.set_stance(stance):
            got = results(compiled, args)
        assert_same(got, results(op, args))


@pytest.mark.parametrize("name", [*list(OPS)[:5], *(pytest.param(n, marks=pytest.mark.slow) for n in list(OPS)[5:])])
def test_one_compiled_graph_serves_every_token_count(name, device):
    assert_compiles_once(OPS[name], device, "aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_the_references_compile_too(name):
    assert_compiles_once(OPS[name], "cpu", "aot_eager")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_inductor_compiles_each_op(name, device):
    assert_compiles_once(OPS[name], device, "inductor")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["top_k", "route", "reduce_fused", "expand_to_fused", "binned_scatter"])
def test_a_checkpoint_compiles(name, device):
    assert_compiles_once(OPS[name], device, "aot_eager", lambda op: lambda *a: checkpoint(op, *a, use_reentrant=False))
