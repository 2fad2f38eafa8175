"""`moekit.sorted_experts` against float64, on each family of kernels."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import moekit
from testing.checks import assert_close
from testing.layer import compare, dense, draw, exactly, step, swiglu, with_factors


def case(counts, H, I, device, before=0, after=0, scores=False, **options):
    """Inputs in which `offsets` stand for ids, and whose spare rows would spoil anything that read them."""
    offsets = before + F.pad(torch.tensor(counts, device=device).cumsum(0), (1, 0))
    inputs = draw(before + sum(counts) + after, H, I, len(counts), 1, device, **options) | {"offsets": offsets}
    weights, _ = inputs.pop("weights"), inputs.pop("ids")
    if scores:
        inputs["weights"] = weights[:, 0]
    for name in {"x", "weights"} & inputs.keys():
        inputs[name][:before] = inputs[name][before + sum(counts) :] = torch.nan
    return inputs


def oracle(x, offsets, weights=None, **rest):
    ids = (torch.arange(len(x), device=x.device)[:, None] >= offsets).sum(1, keepdim=True) - 1
    weights = torch.ones_like(ids) if weights is None else weights[:, None]
    return dense(x.nan_to_num(), ids=ids, weights=weights, **rest)


@with_factors
def fused(x, **rest):
    return moekit.sorted_experts(x, **rest)


def separate(gate_up, **rest):
    return fused(gate_up=tuple(half.clone() for half in gate_up.tensor_split(2, 1)), **rest)


@pytest.mark.parametrize(
    "layer, options",
    [
        pytest.param(fused, {}, marks=pytest.mark.slow),
        (fused, {"scores": True, "biases": True, "rank": 8}),
        pytest.param(separate, {}, marks=pytest.mark.slow),
        (separate, {"scores": True, "biases": True, "transposed": True}),
    ],
    ids=["fused", "fused with everything", "separate", "separate with everything"],
)
def test_output_and_gradients(layer, options, device, family):
    compare(case([70, 0, 5, 130], 80, 144, device, before=3, after=9, **options), layer=layer, oracle=oracle)


@pytest.mark.gpu
def test_rows_past_32_bits(device, family):
    """The last expert's rows start past element 2**31, and the reference needs no others."""
    last, spare = case([0, 100], 2048, 16, device, scores=True), 2**20 + 3
    inputs = last | {
        name: torch.cat([last[name].new_ones(spare, *last[name].shape[1:]), last[name]]) for name in ("x", "weights")
    }
    inputs["offsets"] = F.pad(last["offsets"][1:] + spare, (1, 0))
    dy = torch.randn_like(inputs["x"])
    wanted = step(oracle, exactly(last), dy[-100:].double())
    for got, want in zip(step(fused, inputs, dy), wanted, strict=True):
        own = 100 if len(want) == 100 else 1
        assert_close(got[-own:].bfloat16(), want[-own:], roundings=20)


@pytest.mark.slow
@given(
    counts=st.lists(st.sampled_from([0, 1, 17, 64, 65, 130]), min_size=1, max_size=4),
    before=st.integers(0, 3),
    after=st.integers(0, 70),
    layer=st.sampled_from([fused, separate]),
)
def test_any_groups(counts, before, after, layer, device, family):
    inputs = case([*counts, 9], 80, 144, device, before, after)
    inputs["offsets"] = inputs["offsets"].repeat_interleave(2)[::2]
    compare(inputs, layer=layer, oracle=oracle, roundings=20)


@pytest.mark.parametrize("trained", [["x"], ["gate_up"], ["down"], ["weights"]], ids=str)
def test_frozen_inputs(trained, device):
    compare(case([7, 0, 12], 32, 16, device, 2, 3, scores=True), trained, separate, oracle)


@pytest.mark.parametrize("layer", [fused, separate], ids=["fused", "separate"])
@pytest.mark.parametrize("scores", [False, True])
@pytest.mark.parametrize("options", [{}, {"gate": swiglu}, {"norm": lambda y, ids: y + 1 + ids[:, None]}], ids=list)
def test_on_the_cpu(layer, scores, options):
    inputs = case([7, 0, 12], 24, 10, "cpu", 2, 3, scores, dtype=torch.float32, biases=True)
    compare(inputs, layer=partial(layer, **options), oracle=partial(oracle, **options))


@pytest.mark.parametrize("counts, after", [([0, 0], 0), ([0, 0], 5), ([3, 1], 0)], ids=str)
def test_few_rows_by_their_counts(counts, after, device):
    def layer(offsets, **rest):
        return fused(counts=offsets.diff().int(), **rest)

    compare(case(counts, 33, 7, device, after=after, biases=True), layer=layer, oracle=oracle)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [fused, separate], ids=["fused", "separate"])
def test_corrupt_offsets_stay_inside_the_rows(layer, device, family):
    inputs = case([30, 30, 30], 64, 64, device, scores=True, biases=True)
    compare(inputs | {"offsets": torch.tensor([-(2**40), -5, 60, 2**40], device=device)}, layer=layer, oracle=oracle)
    inputs["offsets"] = torch.tensor([2**40, -5, 60, 2**31], device=device)  # descending: only memory is promised
    assert not step(layer, inputs, torch.randn_like(inputs["x"]), ["down"])[1][0].any()


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [fused, separate], ids=["fused", "separate"])
def test_many_tiles(layer, device, family):
    inputs = case([219, 2246, 5, 8103, 1, 1117, 4693, 0], 1032, 712, device, after=300)
    compare(inputs, layer=layer, oracle=oracle, roundings=18)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"offsets": torch.tensor([4, 9])}, ValueError, r"offsets must have shape \[3\]"),
        ({"offsets": None}, TypeError, "either offsets or counts"),
        ({"counts": torch.tensor([4, 5])}, TypeError, "either offsets or counts"),
        ({"weights": torch.ones(9, 1)}, ValueError, r"weights must have shape \[9\]"),
        ({"gate_up": (torch.ones(2, 6, 8), torch.ones(2, 5, 8))}, ValueError, "the up half of gate_up must have shape"),
        ({"gate_up": (torch.ones(2, 6, 8),) * 2, "interleaved": True}, ValueError, "must hold two halves"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        fused(**case([4, 5], 8, 6, "cpu", dtype=torch.float32) | change)
