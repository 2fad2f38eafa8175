"""Inputs for the layer, and its comparison with float64."""

import torch
from torch.nn import functional as F

import moekit
from testing.checks import assert_close

FACTORS = [("gate_up_a", "gate_up_b"), ("down_a", "down_b")]
SCALE = 0.5
GPT_OSS = moekit.Gate(alpha=1.702, beta=1.0, clamp=7.0, interleaved=True)


def draw(T, H, I, E, K, device, dtype=torch.bfloat16, parts=2, biases=False, rank=0, transposed=False):
    def matrices(outer, inner, dtype):
        w = (torch.randn(E, outer, inner, device=device) / inner**0.5).to(dtype)
        return w.mT.contiguous().mT if transposed else w

    inputs = {
        "x": torch.randn(T, H, device=device).to(dtype),
        "gate_up": matrices(parts * I, H, dtype),
        "down": matrices(H, I, dtype),
        "ids": torch.randint(E, (T, K), device=device),
        "weights": torch.rand(T, K, device=device) + 0.5,
    }
    for name in "gate_up", "down":
        _, outer, inner = inputs[name].shape
        if biases:
            inputs[f"{name}_bias"] = torch.randn(E, outer, device=device).to(dtype)
        if rank:
            inputs[f"{name}_a"] = matrices(rank, inner, torch.float32)
            inputs[f"{name}_b"] = matrices(outer, rank, torch.float32)
    return inputs


def make_exact(inputs):
    """Put `h` on a grid that 16 bits hold, from about -12 to 12. A clamp's derivative jumps if rounding moves it."""
    x, gate_up = inputs["x"], inputs["gate_up"]
    x.copy_((2 * x).round().clamp(-4, 4))
    gate_up.copy_(torch.randint_like(gate_up, -4, 5) / 8 * (torch.rand_like(gate_up) < 32 / x.shape[1]))
    for name, steps in ("gate_up_bias", 8), ("gate_up_a", 0), ("gate_up_b", 8):
        if name in inputs:
            inputs[name].copy_((inputs[name] * steps).round() / 8)
    return inputs


def with_factors(layer):
    """`layer`, taking its low-rank factors by name as `draw` gives them."""

    def run(**inputs):
        lora = tuple(moekit.LoRA(inputs.pop(a), inputs.pop(b), SCALE) if a in inputs else None for a, b in FACTORS)
        return layer(**inputs, lora=lora)

    return run


experts = with_factors(moekit.experts)


def swiglu(h):
    gate, up = h.tensor_split(2, dim=-1)
    return F.silu(gate) * up


def dense(x, gate_up, down, ids, weights, gate=swiglu, norm=None, **more):
    """Every expert on every token, and then a choice: nothing in common with the kernels or the reference."""

    def project(name, rows, w):
        if f"{name}_a" in more:
            w = w + SCALE * more[f"{name}_b"] @ more[f"{name}_a"]
        return torch.einsum("...ei,eoi->...eo", rows, w) + more.get(f"{name}_bias", 0)

    every = torch.arange(len(down), device=x.device)
    y = project("down", gate(project("gate_up", x[..., None, :], gate_up)), down)
    share = torch.where(ids[..., None] == every, weights[..., None], 0).sum(-2)
    return ((y if norm is None else norm(y, every)) * share[..., None]).sum(-2)


def floats(inputs):
    return [name for name, t in inputs.items() if t.is_floating_point()]


def exactly(inputs):
    return {name: t.double() if t.is_floating_point() else t for name, t in inputs.items()}


def step(layer, inputs, dy, trained=None):
    """The output, and the gradients of those that are `trained`: by default, all."""
    trained = trained or floats(inputs)
    inputs = {name: t.detach().requires_grad_(name in trained) for name, t in inputs.items()}
    out = layer(**inputs)
    return [out, *torch.autograd.grad(out, [inputs[name] for name in trained], dy)]


def compare(inputs, trained=None, layer=experts, oracle=dense, roundings=12):
    """By default, allows for the worst element after five roundings in a row."""
    dy, trained = torch.randn_like(inputs["x"]), trained or floats(inputs)
    got, wanted = step(layer, inputs, dy, trained), step(oracle, exactly(inputs), dy.double(), trained)
    for name, mine, want in zip(["the output", *trained], got, wanted, strict=True):
        try:
            assert_close(mine.to(dy.dtype), want, roundings)
        except AssertionError as error:
            error.add_note(f"in {name}")
            raise
    assert [t.dtype for t in got[1:]] == [inputs[name].dtype for name in trained]
    assert_close(layer(**inputs), wanted[0], roundings * 2 / 3)
    return got
