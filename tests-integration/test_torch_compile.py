"""The layer and the grouped products under `torch.compile`: one graph for every token count, and eager's results."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moekit
from moekit_gemm import grouped_mm, grouped_weight_grad
from moekit_routing import top_k
from testing.checks import assert_close
from testing.layer import draw, experts, step, swiglu


def sorted_rows(x, gate_up, down, ids, weights, **rest):
    counts = (ids[:, :1] == torch.arange(3, device=x.device)).sum(0)
    halves = gate_up[:, :16], gate_up[:, 16:]
    return moekit.sorted_experts(x, halves, down, counts=counts, weights=weights[:, 0], **rest)


def products(x, gate_up, down, ids, weights):
    offsets = torch.tensor([0, 9, 9, 1000], device=x.device)
    a = grouped_mm(x, gate_up.mT, offsets, gather=ids[:, 0], gate="swiglu")
    return grouped_mm(a, down.mT + grouped_weight_grad(a, x, offsets) / 64, offsets) * weights[:, :1].to(x.dtype)


def batched(x, ids, weights, **rest):
    return moekit.experts(x[None], ids=ids[None], weights=weights[None], **rest)[0]


def checkpointed(**inputs):
    return checkpoint(moekit.experts, *inputs.values(), use_reentrant=False)


EVERYTHING = {"biases": True, "rank": 4, "transposed": True}
CASES = {
    "plain": (batched, {}),
    "everything": (partial(experts, gate=moekit.Gate(alpha=1.702, beta=1.0, clamp=7.0), interleaved=True), EVERYTHING),
    "function": (partial(experts, gate=swiglu, norm=lambda y, ids: y.tanh()), EVERYTHING),
    "sorted": (sorted_rows, {"biases": True}),
    "products": (products, {}),
    "checkpointed": (checkpointed, {}),
}


def compare(name, device, backend, dtype, sizes):
    torch.compiler.reset()
    layer, options = CASES[name]
    compiled = torch.compile(lambda **inputs: layer(**inputs), fullgraph=True, dynamic=True, backend=backend)
    for T in sizes:
        inputs = draw(T, 32, 16, 3, 2, device, dtype, **options)
        dy = torch.randn_like(inputs["x"])
        with torch.compiler.set_stance("default" if T == sizes[0] else "fail_on_recompile"):
            results = [*step(compiled, inputs, dy), compiled(**inputs)]
        for got, want in zip(results, [*step(layer, inputs, dy), layer(**inputs)], strict=True):
            assert_close(got.to(dtype), want, roundings=16)


@pytest.mark.parametrize("name", ["plain", *(pytest.param(name, marks=pytest.mark.slow) for name in list(CASES)[1:])])
def test_on_the_kernels(name, device):
    dtype = torch.float32 if name in ("function", "products") else torch.bfloat16  # where Inductor skips roundings
    compare(name, device, "inductor" if device.type == "cuda" else "aot_eager", dtype, (21, 90))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(name):
    compare(name, "cpu", "aot_eager", torch.float32, (21, 90, 300))


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_module_infers_and_refuses_to_train(strict, device):
    moe, x = moekit.MoE(32, 16, 4, 2, shared_intermediate=16, device=device), torch.randn(9, 32, device=device)
    exported = torch.export.export(moe, (x,), strict=strict).module()
    y = exported(x)
    with torch.no_grad():
        assert_close(torch.compile(exported, backend="aot_eager")(x), y, roundings=16)
    assert_close(y, moe(x), roundings=16)
    with pytest.raises(NotImplementedError, match=r"torch\.export"):
        y.sum().backward()


@pytest.mark.slow
def test_an_argument_without_a_gradient_may_require_one():
    logits, bias = torch.randn(9, 8), torch.randn(8, requires_grad=True)
    weights, _ = torch.compile(top_k, fullgraph=True, backend="aot_eager")(logits, 2, bias=bias)
    assert torch.equal(weights, top_k(logits, 2, bias=bias)[0]) and not weights.requires_grad
