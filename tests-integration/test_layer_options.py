"""The layer's gates, biases, low-rank factors and norm against float64, on each family of kernels."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

import moekit
from moekit import Gate
from moekit_gemm import products
from testing.checks import assert_close
from testing.layer import (
    GPT_OSS,
    compare,
    dense,
    draw,
    exactly,
    experts,
    floats,
    make_exact,
    step,
    swiglu,
    with_factors,
)


def halves(function):
    return lambda h: function(*h.tensor_split(2, dim=-1))


def gpt_oss(h):
    gate, up = h[..., ::2].clamp(max=7), h[..., 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


GATES = {
    "swiglu": ("swiglu", swiglu),
    "gpt-oss": (GPT_OSS, gpt_oss),
    "clamp after": (Gate(clamp=2, clamp_after=True), halves(lambda g, u: F.silu(g).clamp(max=2) * u.clamp(-2, 2))),
    "geglu": ("geglu", halves(lambda g, u: F.gelu(g) * u)),
    "geglu_tanh": ("geglu_tanh", halves(lambda g, u: F.gelu(g, approximate="tanh") * u)),
    "relu2": ("relu2", lambda h: h.clamp(min=0) ** 2),
}


def case(name, *shape, **options):
    """The inputs, the layer and its oracle."""
    gate, function = GATES[name]
    inputs = draw(*shape, parts=1 if name == "relu2" else 2, **options)
    if getattr(gate, "clamp", None):
        make_exact(inputs)
    return inputs, {"layer": partial(experts, gate=gate), "oracle": partial(dense, gate=function)}


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str)
def test_gates(name, dtype, device, family):
    """bf16 is too coarse to tell the two GELUs apart."""
    inputs, pair = case(name, 70, 48, 80, 2, 1, device, dtype)
    compare(inputs, **pair)


@pytest.mark.parametrize("name", GATES)
def test_gates_on_a_few_tokens_with_biases(name, device):
    inputs, pair = case(name, 5, 48, 80, 3, 2, device, torch.float16, biases=True, transposed=name == "gpt-oss")
    assert_close(pair["layer"](**inputs), pair["oracle"](**exactly(inputs)), roundings=6)


@pytest.mark.slow
@pytest.mark.parametrize("name", GATES)
def test_gates_far_from_zero_and_on_nan(name, device, family):
    """With identities for weights, the layer is its gate."""
    (gate, function), parts = GATES[name], 1 if name == "relu2" else 2
    values = torch.tensor([-1e9, -300, -7, -2, 0, 2, 7, 300, 1e9], device=device)
    x = torch.cartesian_prod(values, values)
    x = (x.repeat(1, 16) if name == "gpt-oss" else x.repeat_interleave(16, 1)).bfloat16()
    x[40] = torch.nan
    eye, ids = torch.eye(32, device=device).bfloat16()[None], torch.zeros(81, 1, dtype=torch.int64, device=device)
    inputs = {"x": x, "gate_up": eye, "down": eye[..., : 32 // parts], "ids": ids, "weights": ids + 1.0}
    got = step(partial(moekit.experts, gate=gate), inputs, torch.ones_like(x), ["x"])
    wanted = step(partial(dense, gate=function), exactly(inputs), torch.ones_like(x).double(), ["x"])
    assert got[0][40].isnan().all()
    for mine, want in zip(got, wanted, strict=True):
        limit = 0.02 * want.abs() + 0.002 * x.abs().amax(1, keepdim=True)
        assert ((mine - want).abs() <= limit)[~x[:, 0].isnan()].all()


@pytest.mark.parametrize(
    "name, options",
    [
        ("swiglu", {"biases": True}),
        ("gpt-oss", {"biases": True, "transposed": True}),
        ("swiglu", {"rank": 16}),
        ("relu2", {"biases": True, "rank": 5, "transposed": True}),
        ("gpt-oss", {"biases": True, "rank": 72}),
    ],
    ids=str,
)
def test_biases_and_factors(name, options, device, family):
    inputs, pair = case(name, 70, 80, 144, 3, 2, device, **options)
    inputs["ids"][inputs["ids"] == 1] = -1
    grads = dict(zip(floats(inputs), compare(inputs, **pair)[1:], strict=True))
    assert not any(grad[1].any() for name, grad in grads.items() if name not in ("x", "weights"))


def test_interleaved_as_an_argument(device):
    inputs = draw(20, 32, 16, 3, 2, device, biases=True)
    mixed = {
        name: inputs[name].unflatten(1, (2, 16)).transpose(1, 2).flatten(1, 2) for name in inputs if "gate" in name
    }
    assert_close(moekit.experts(**inputs | mixed, interleaved=True), dense(**exactly(inputs)), roundings=6)


@pytest.mark.parametrize("shape", [(9, 33, 7, 3, 2), (0, 32, 16, 3, 2), (70, 32, 0, 2, 1)], ids=str)
def test_biases_and_factors_at_unusual_sizes(shape, device):
    compare(draw(*shape, device, biases=True, rank=3))


@pytest.mark.parametrize("name", ["gate_up_bias", "gate_up_a", "gate_up_b", "down_bias", "down_a", "down_b", "weights"])
def test_one_trained_input(name, device):
    compare(draw(20, 32, 16, 2, 2, device, biases=True, rank=4), [name])


@pytest.mark.parametrize("adapted", ["gate_up", "down"])
def test_frozen_weights_beside_factors_get_no_full_gradient(adapted, device, monkeypatch):
    inputs, shapes, product = draw(20, 96, 80, 2, 2, device, rank=4), [], products.weight_gradient
    inputs = {name: t for name, t in inputs.items() if name[-2:] not in ("_a", "_b") or name.startswith(adapted)}
    monkeypatch.setattr(products, "weight_gradient", lambda *a: shapes.append(a[-1].shape) or product(*a))
    compare(inputs, ["x", f"{adapted}_a", f"{adapted}_b"])
    assert {min(shape[1:]) for shape in shapes} == {16}


@pytest.mark.parametrize("gate", ["swiglu", swiglu], ids=["fused", "function"])
def test_a_bias_gradient_is_summed_in_fp32(gate, device):
    inputs = draw(300, 16, 16, 1, 1, device, biases=True)
    inputs["weights"].fill_(1)
    assert (
        step(partial(experts, gate=gate), inputs, torch.ones_like(inputs["x"]), ["down_bias"])[1] == 300
    ).all()  # bf16 stops at 256


@pytest.mark.parametrize("gate", ["swiglu", swiglu], ids=["fused", "function"])
def test_an_idle_experts_biases_and_factors_reach_nothing(gate, device, family):
    inputs, dy = draw(30, 32, 16, 3, 2, device, biases=True, rank=4), torch.randn(30, 32, device=device).bfloat16()
    inputs["ids"] = (inputs["ids"] % 2 * 2 - 1).roll(1)  # -1 or 1
    clean = step(partial(experts, gate=gate), inputs, dy)
    for name in set(floats(inputs)) - {"x", "weights"}:
        inputs[name][::2] = torch.nan
    assert all(map(torch.equal, step(partial(experts, gate=gate), inputs, dy), clean))


@pytest.mark.parametrize("gate", [GPT_OSS, lambda h: h[..., :24].sin() * h[..., 24:]], ids=["record", "function"])
@pytest.mark.parametrize("layer", [moekit.experts, moekit.reference.experts], ids=["layer", "reference"])
def test_a_callers_gate_and_norm(layer, gate, device):
    def norm(rows, ids):
        return F.rms_norm(rows, [32], eps=0.01) * (ids[:, None] + 1)

    inputs = draw(30, 32, 24, 3, 2, device, torch.float32, biases=True, rank=4)
    inputs["ids"][0] = 3
    options = {"gate": gate, "norm": norm}
    compare(inputs, layer=partial(with_factors(layer), **options), oracle=partial(dense, **options))


@pytest.mark.parametrize("name", GATES)
def test_on_the_cpu(name):
    inputs, pair = case(name, 30, 24, 10, 4, 3, "cpu", torch.float32, biases=True, rank=3)
    compare(inputs | {"ids": inputs["ids"] - 1}, **pair)


def test_autocast_with_biases_and_factors(device):
    inputs = draw(30, 32, 16, 3, 2, device, torch.float32, biases=True, rank=4)
    dy = torch.randn_like(inputs["x"]).bfloat16()
    got = step(torch.autocast(device.type, torch.bfloat16)(experts), inputs, dy)
    assert [t.dtype for t in got] == [torch.bfloat16] + [torch.float32] * 10
    for mine, want in zip(got, step(dense, exactly(inputs), dy.double()), strict=True):
        assert_close(mine.bfloat16(), want, roundings=16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, shape, options",
    [
        ("gpt-oss", (3000, 2880, 1472, 8, 4), {"biases": True, "transposed": True}),
        ("swiglu", (5001, 1024, 768, 64, 6), {"rank": 16}),
        ("relu2", (9000, 1032, 1864, 20, 3), {"biases": True, "rank": 136}),
    ],
    ids=str,
)
def test_model_sizes(name, shape, options, device, family):
    inputs, pair = case(name, *shape, device, **options)
    dy, reference = torch.randn_like(inputs["x"]), partial(with_factors(moekit.reference.experts), gate=GATES[name][1])
    first = step(pair["layer"], inputs, dy)
    for mine, want in zip(first, step(reference, exactly(inputs), dy.double()), strict=True):
        assert_close(mine.bfloat16(), want, roundings=20)  # the worst of millions of elements
    for _ in range(10):
        assert all(map(torch.equal, step(pair["layer"], inputs, dy), first))
