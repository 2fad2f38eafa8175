"""The layer on random inputs of every kind, on corrupt ones, and past the limits of 32-bit offsets and of grids."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moekit
from testing.checks import assert_close
from testing.layer import GPT_OSS, dense, draw, exactly, experts, floats, make_exact, step, with_factors

KINDS = {  # what the kernels are compiled for; all else is drawn
    "swiglu": (moekit.Gate(), 0, {}),
    "gpt-oss": (GPT_OSS, 0, {"biases": True, "transposed": True}),
    "lora in fp16": (moekit.Gate(), 0, {"rank": 16, "dtype": torch.float16}),
    "odd relu2 in fp32": (moekit.Gate("relu2"), 3, {"parts": 1, "dtype": torch.float32}),
}


def spaced(tensor):
    """The same values, every second one of a wider matrix."""
    return torch.stack([tensor, tensor], -1)[..., 0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_random_inputs(kind, data, device, family):
    (gate, odd, options), most = KINDS[kind], 900 if device.type == "cuda" else 70
    T, E = data.draw(st.integers(0, most)), data.draw(st.integers(1, 12 if device.type == "cuda" else 3))
    H, I = (16 * data.draw(st.integers(5, 5 + most // 40)) + odd for _ in range(2))
    torch.manual_seed(data.draw(st.integers(0, 2**32)))
    inputs = draw(T, H, I, E, 2, device, **options)
    if gate.clamp:
        make_exact(inputs)
    skew, beyond = data.draw(st.sampled_from([1, 3, 30])), data.draw(st.integers(0, 2))
    ids = (torch.rand(T, 2, device=device) ** skew * (E + 2 * beyond)).long().roll(1) - beyond * (skew == 1)
    inputs["ids"] = ids.to(data.draw(st.sampled_from([torch.int32, torch.int64])))
    for name in data.draw(st.sets(st.sampled_from(["x", "ids", "weights"]))):
        inputs[name] = spaced(inputs[name])

    dy, layer = torch.randn_like(inputs["x"]), partial(experts, gate=gate)
    got, wanted = step(layer, inputs, dy), step(partial(dense, gate=gate), exactly(inputs), dy.double())
    for name, mine, want in zip(["out", *floats(inputs)], got, wanted, strict=True):
        # A few slots' gradients may all cancel, so theirs count against the usual size of a dot product.
        usual = H**0.5 * wanted[0].square().mean().sqrt().nan_to_num() if name == "weights" else 0
        # So may the few large terms of a weight's gradient, where an expert has only a few rows.
        assert_close((mine + usual).to(dy.dtype), want + usual, roundings=48 if want.ndim == 3 else 24)
    assert_close(layer(**inputs), wanted[0], roundings=16)


@pytest.mark.parametrize("T", [5, 70])
def test_corrupt_ids_are_empty_slots(T, device, family):
    inputs = draw(T, 80, 144, 3, 2, device, biases=True)
    wild = torch.tensor([-(2**63), -(2**32), -1, 3, 2**31, 2**32, 2**32 + 1, 2**63 - 1], device=device)
    inputs["ids"][:, 0] = wild[torch.arange(T) % len(wild)]
    tame, dy = inputs | {"ids": inputs["ids"].clamp(-1, 3)}, torch.randn_like(inputs["x"])
    assert all(map(torch.equal, step(experts, inputs, dy), step(experts, tame, dy)))
    assert_close(experts(**inputs), dense(**exactly(tame)), roundings=8)


def test_a_token_does_not_depend_on_the_others_in_a_batch_of_one_size(device, family):
    inputs, others = (draw(70, 80, 144, 3, 2, device) for _ in range(2))
    for name in "x", "ids", "weights":
        others[name][40] = inputs[name][3]
    others |= {name: inputs[name] for name in ("gate_up", "down")}
    assert torch.equal(experts(**inputs)[3], experts(**others)[40])


@pytest.mark.parametrize("sizes", [(2**28, 8), (2**31, 1)], ids=str)
def test_too_many_slots_are_refused_before_any_work(sizes):
    inputs = draw(1, 8, 8, 2, 1, "cpu")
    inputs |= {
        "x": inputs["x"].expand(sizes[0], 8),
        **{name: inputs[name].expand(sizes) for name in ("ids", "weights")},
    }
    with pytest.raises(ValueError, match="the number of rows must be from 0 to 2147482624, got 2147483648"):
        experts(**inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "T, H, I, E, K",
    [(65600, 4096, 80, 3, 8), (65600, 80, 2048, 3, 8), (300, 2048, 2048, 258, 2)],
    ids=["rows of y", "rows of h", "weights"],
)
def test_past_32_bits(T, H, I, E, K, device, family):
    """The last expert has the last 100 tokens to itself, so that the reference needs nothing else."""
    inputs = draw(T, H, I, 2, K, device, biases=True)
    for name in "gate_up", "down", "gate_up_bias", "down_bias":
        inputs[name] = inputs[name][(torch.arange(E, device=device) == E - 1).long()]
    inputs["ids"][-100:] = E - 1
    dy = torch.randn_like(inputs["x"])
    last = {name: t[-100:] if len(t) == T else t[-1:] for name, t in inputs.items()}
    last["ids"] = torch.zeros_like(last["ids"])
    wanted = step(with_factors(moekit.reference.experts), exactly(last), dy[-100:].double())
    for got, want in zip(step(experts, inputs, dy), wanted, strict=True):
        assert_close(got[-len(want) :].bfloat16(), want, roundings=20)
    few = {name: t[-3:] if len(t) == T else t for name, t in inputs.items()}
    assert_close(experts(**few), wanted[0][-3:], roundings=8)


@pytest.mark.gpu
def test_the_most_experts_and_more_tiles_than_a_second_grid_axis_holds(device, family):
    inputs = draw(2**20 + 1, 16, 16, 4096, 10, device)
    dy = torch.randn_like(inputs["x"])
    got = step(experts, inputs, dy, ["x", "weights"])
    last = {name: t[-5:] if name in ("x", "ids", "weights") else t for name, t in inputs.items()}
    for mine, want in zip(got, step(dense, exactly(last), dy[-5:].double(), ["x", "weights"]), strict=True):
        assert_close(mine[-5:].bfloat16(), want, roundings=12)
