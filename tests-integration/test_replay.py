"""From its third call on like tensors an op follows a recipe, which must do just what the op's own code would."""

import functools
import gc
import weakref

import pytest
import torch
import triton
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moekit
import moekit_gemm
import moekit_permute
import moekit_reduce
import moekit_routing
from moekit._replay import rehearsing
from testing.checks import assert_close


def randn(*shape, device, dtype=torch.bfloat16):
    return (torch.randn(shape, device=device) / 4).to(dtype)


def layer(T, trains, K=2):
    def case(device):
        leaves = [
            randn(*shape, device=device).requires_grad_(trains) for shape in [(T, 64), (3, 64, 64), (3, 64, 32), (T, K)]
        ]
        ids, dy = torch.randint(-1, 3, (T, K), device=device), randn(T, 64, device=device)

        def call():
            out = moekit.experts(*leaves[:3], ids, leaves[3])
            return out, torch.autograd.grad(out, leaves, dy) if trains else ()

        return call

    return case


def products(device):
    x, w, sizes = randn(40, 64, device=device), randn(3, 32, 64, device=device), torch.randint(14, (3,), device=device)
    offsets, c = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)), randn(40, 32, device=device)
    return lambda: (
        dy := moekit_gemm.grouped_mm(x, w.mT, offsets),
        moekit_gemm.grouped_weight_grad(x, dy, offsets),
        moekit_gemm.backend.gmm(x, w, sizes, trans_b=True, c=c).clone(),
        moekit_gemm.backend.gmm(x, dy, sizes.cpu(), trans_a=True),
        torch.autograd.grad(moekit_gemm.grouped_mm(x, leaf := w.mT.requires_grad_(), offsets), leaf, dy),
    )


def routes(device):
    logits = randn(70, 8, device=device).requires_grad_()

    def call():
        weights, ids, plan = moekit_routing.route(logits, 2)
        data = moekit_routing.routing(logits, 2)[0]
        tiles, mapping = moekit_routing.compute_metadata(data, 140, 16), moekit_routing.get_fused_mapping(ids, 8, 0, 4)
        return weights, plan, data.gate_scal, tiles.buffer, mapping[:7], torch.autograd.grad(weights, logits, weights)

    return call


def moves(device):
    x, ids = randn(9, 48, device=device).requires_grad_(), torch.randint(3, (9, 2), device=device)
    plan, weights = moekit_routing.plan(ids, 3), randn(9, 2, device=device).requires_grad_()

    def call():
        rows = moekit_permute.binned_gather(x, plan.slot_of_row, plan.offsets[1:], 7, 2)
        out = moekit_permute.binned_scatter(rows, plan.slot_of_row, weights.view(-1), plan.offsets[1:], 2)
        out = out + moekit_reduce.reduce_fused(rows.flatten(0, 1), weights, plan.row_of_slot)
        return out, torch.autograd.grad(out, (x, weights), out)

    return call


CASES = {
    "step": layer(20, True),
    "forward": layer(70, False),
    "decode": layer(3, False),
    "products": products,
    "routes": routes,
    "moves": moves,
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_recipe_serves_other_tensors(case, device, family, monkeypatch):
    first, second = case(device), case(device)
    want = tree_leaves(first())
    second()
    if case is not products:  # where sizes on the host are read at every call
        for package in "gemm", "permute", "routing":  # now a launch that is not from a recipe fails
            monkeypatch.setattr(f"moekit_{package}._launch.current", None)
    for got, wanted in zip(tree_leaves(first()), want, strict=True):
        assert torch.equal(got, wanted) and got.stride() == wanted.stride()


def test_what_only_looks_alike_is_told_apart(device, family):
    """Each of these has the shapes of the one before. The last is the same tensor twice, and then is not."""
    offsets = torch.tensor([0, 20, 64], device=device)
    memory = randn(2 * 64 * 64 + 1, device=device)
    x, y, odd = memory[:4096].view(64, 64), memory[4096:-1].view(64, 64), memory[1:4097].view(64, 64)
    for a, b in [(x, x)] * 3 + [(x, y), (y, x), (odd, y), (x.T, y), (y.T, x), (x.T, y), (x.half(), y.half())]:
        want = torch.stack([a[:20].double().T @ b[:20].double(), a[20:].double().T @ b[20:].double()])
        assert_close(moekit_gemm.grouped_weight_grad(a, b, offsets), want)


def test_selective_checkpointing_sees_no_recipe_or_rehearsal(device, monkeypatch):
    monkeypatch.setattr(moekit.fused, "_rehearsed", set())
    x, gate_up, down = (randn(*shape, device=device).requires_grad_() for shape in [(21, 64), (3, 64, 64), (3, 64, 32)])
    inputs = x, gate_up, down, torch.randint(3, (21, 2), device=device), randn(21, 2, device=device)
    inputs[-1].requires_grad_()
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.sum.dim_IntList])

    def block():
        return moekit.experts(*inputs).sum(0).square().sum()

    grads = [torch.autograd.grad(checkpoint(block, use_reentrant=False, context_fn=contexts), x)[0] for _ in range(2)]
    assert all(torch.equal(grad, torch.autograd.grad(block(), x)[0]) for grad in grads)


def test_references_take_function_transforms():
    logits = torch.randn(5, 8, requires_grad=True)
    best = torch.func.grad(lambda z: moekit_routing.top_k(z, 2)[0][:, 0].sum())(logits)
    assert_close(best, torch.autograd.grad(logits.double().topk(2)[0].softmax(1)[:, 0].sum(), logits)[0])


def test_a_tensor_without_memory_is_refused(device):
    ids = torch.zeros(4, 2, dtype=torch.int64, device=device)
    for _ in range(3):
        moekit_routing.plan(ids, 2)
    ids.untyped_storage().resize_(0)  # as FSDP leaves a parameter
    with pytest.raises(ValueError, match="has no memory"):
        moekit_routing.plan(ids, 2)


@pytest.mark.gpu
def test_a_first_step_compiles_in_its_rehearsal(device, family, monkeypatch):
    rehearsed, compile_ = [], triton.JITFunction._do_compile
    monkeypatch.setattr(moekit.fused, "_rehearsed", set())
    monkeypatch.setattr(
        triton.JITFunction, "_do_compile", lambda *args: rehearsed.append(rehearsing.get()) or compile_(*args)
    )
    layer(20, True, K=7)(device)()  # no other test has this K
    assert len(rehearsed) >= 3 and all(rehearsed)


def test_checks_still_run(device):
    ids = torch.zeros(4, 2, dtype=torch.int64, device=device)
    for _ in range(3):
        moekit_routing.plan(ids, 2)
    for wrong in 2.0, [2]:
        with pytest.raises(TypeError, match="num_experts must be an int"):
            moekit_routing.plan(ids, wrong)


def test_a_recipe_holds_no_tensor(device):
    gc.disable()
    try:
        for _ in range(3):
            ids = torch.zeros(5, 3, dtype=torch.int64, device=device)
            watched = [weakref.ref(t) for t in (ids, *moekit_routing.plan(ids, 5))]
            del ids
            assert not any(ref() is not None for ref in watched)
    finally:
        gc.enable()


@pytest.mark.gpu
def test_tf32_can_be_turned_off_again(device, monkeypatch):
    x, w = torch.randn(64, 64, device=device), torch.randn(1, 64, 64, device=device)
    offsets = torch.tensor([0, 64], device=device)
    for precision in "tf32", "tf32", "tf32", "ieee":
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        got = moekit_gemm.grouped_mm(x, w, offsets)
    assert_close(got, x.double() @ w[0].double())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["step", "forward", "decode", "moves"])
def test_no_op_waits_for_the_device(name, device, family):
    call = CASES[name](device)
    logits, w = randn(70, 8, device=device).requires_grad_(), randn(8, 8, 16, device=device).requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            call()
            weights, _, plan = moekit_routing.route(logits, 2, score="sigmoid")
            rows = moekit_gemm.grouped_mm(logits, w, plan.offsets, gather=plan.slot_of_row // 2, gate="swiglu")
            (moekit_gemm.gmm(rows, w, plan.counts).sum() + weights.sum()).backward()
        with pytest.raises(RuntimeError, match="synchroniz"):
            weights.sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.slow
def test_a_sweep_of_batch_sizes_compiles_few_kernels(binaries):
    gate_up, down = (
        torch.empty(128, 1536, 2048, dtype=torch.bfloat16),
        torch.empty(128, 2048, 768, dtype=torch.bfloat16),
    )
    x, logits = torch.empty(5000, 2048, dtype=torch.bfloat16), torch.empty(5000, 128)
    for T in [*range(1, 200), *range(200, 5001, 16)]:
        weights, ids = moekit_routing.top_k(logits[:T], 8)
        moekit.experts(x[:T], gate_up, down, ids, weights)
    assert len(binaries) <= 20, [binary.name for binary in binaries]
