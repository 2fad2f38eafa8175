"""`reduce_fused` against float64, and bit for bit against exact fractions."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moekit_reduce import _rows, reduce_fused
from testing.checks import assert_close

E4M3, NAN, INF = torch.float8_e4m3fn, float("nan"), float("inf")


def draw_rows(T, K, filled=0.7):
    """Distinct rows for that share of the slots, and a row count that leaves some unused."""
    L = T * K + 3
    return torch.randperm(L)[: T * K].view(T, K).where(torch.rand(T, K) < filled, -1).int(), L


def oracle(y, weights, row_of_slot, row_scales=None):
    """The sum as a product with a [T, L] matrix, in float64."""
    chosen = (row_of_slot[:, :, None] == torch.arange(len(y))).double()
    mixing = (chosen if weights is None else chosen * weights[:, :, None]).sum(1)
    return (mixing if row_scales is None else mixing * row_scales) @ y.double()


def bits(tensor):
    return tensor.detach().cpu().contiguous().view(torch.uint8)


# What is compiled in: the rows' dtype, H, the range of K, the layout, the indices' dtype, weights, and row scales.
VARIANTS = [
    (torch.bfloat16, 1040, (2, 8), "dense", torch.int32, torch.float32, False),
    (torch.bfloat16, 33, (9, 15), "sliced", torch.int64, torch.bfloat16, True),
    (torch.float16, 2064, (1, 1), "dense", torch.int16, None, False),
    (torch.float16, 7, (33, 40), "transposed", torch.int32, torch.float16, False),
    (torch.float32, 1, (2, 8), "sliced", torch.int64, torch.float32, False),
    (torch.float32, 300, (2, 8), "transposed", torch.int32, None, True),
    (torch.float64, 48, (2, 8), "dense", torch.int64, torch.float32, True),
]


@given(variant=st.sampled_from(VARIANTS), T=st.integers(0, 5), filled=st.floats(0, 1), seed=st.integers(0, 2**16))
def test_output_and_gradients(place, put, variant, T, filled, seed):
    """The numbers are positive, since a sum of a few that happened to cancel would fail any relative tolerance."""
    torch.manual_seed(seed)
    dtype, H, (least, most), layout, index_dtype, weight_dtype, scaled = variant
    K = least + seed % (most - least + 1)
    row_of_slot, L = draw_rows(T, K, filled)
    shapes = ((T, H), dtype), ((L, H), dtype), ((T, K), weight_dtype), ((L,), torch.float32 if scaled else None)
    dout, *data = (kind and (torch.rand(shape) + 0.5).to(kind) for shape, kind in shapes)
    exact = [t if t is None else t.double().clone().requires_grad_() for t in data]
    want = oracle(exact[0], exact[1], row_of_slot, exact[2])
    want.backward(dout.double())

    y, weights, row_scales = inputs = [t if t is None else put(t, layout).requires_grad_() for t in data]
    arguments = (y, row_scales) if scaled else y, weights, put(row_of_slot.to(index_dtype), layout)
    got = reduce_fused(*arguments)
    got.backward(put(dout, layout))

    assert got.dtype == dtype
    assert_close(got, want)
    for tensor, twin in zip(inputs, exact, strict=True):
        if tensor is not None:
            assert_close(tensor.grad, twin.grad, roundings=4 if tensor.dtype == torch.float32 else 1)
    with torch.no_grad():
        assert torch.equal(bits(reduce_fused(*arguments)), bits(got))


def fma(a, b, c):
    """The fp32 number nearest to a * b + c."""
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    near = np.float32(float(exact))
    candidates = near, np.nextafter(near, np.float32(INF)), np.nextafter(near, np.float32(-INF))
    return min(candidates, key=lambda value: abs(Fraction(float(value)) - exact))


@pytest.mark.parametrize("fp8_format", ["", "e4m3"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_bits_are_those_of_one_fma_per_slot_in_order(place, dtype, fp8_format):
    T, K, H = 4, 9, 32
    row_of_slot, L = draw_rows(T, K)
    y, weights, row_scales, sf = torch.randn(L, H).to(dtype), torch.randn(T, K), torch.randn(L), torch.tensor([-1.7])
    total = np.zeros((T, H), np.float32)
    for t, k, h in itertools.product(range(T), range(K), range(H)):
        if (row := row_of_slot[t, k]) >= 0:
            total[t, h] = fma(y[row, h], weights[t, k] * row_scales[row], total[t, h])
    want = (torch.from_numpy(total) * sf).to(E4M3) if fp8_format else torch.from_numpy(total).to(dtype)

    y, weights, row_scales, sf, row_of_slot = (t.to(place) for t in (y, weights, row_scales, sf, row_of_slot))
    got = reduce_fused((y, row_scales), weights, row_of_slot, fp8_format, sf if fp8_format else None)
    assert got.dtype == want.dtype and torch.equal(bits(got), bits(want))


def test_every_tile_gives_the_same_bits(device, monkeypatch):
    row_of_slot, L = draw_rows(2, 9)
    inputs = [t.to(device) for t in (torch.randn(L, 1040), row_of_slot, torch.randn(2, 9))]
    want = bits(reduce_fused(inputs[0], inputs[2], inputs[1]))
    for tile in {_rows.few_tokens_tile(8), *(_rows.sum_tile(H, size) for H in (256, 512, 1024) for size in (2, 4, 8))}:
        monkeypatch.setattr(_rows, "few_tokens_tile", lambda K, tile=tile: tile)
        assert torch.equal(bits(_rows.sum_rows(*inputs, torch.empty(2, 1040, device=device))), want)


def test_an_empty_slot_keeps_the_sign_of_zero(place):
    y = torch.full((1, 16), -1e-30, device=place)  # the product underflows to -0
    got = reduce_fused(y, torch.full((2, 2), 1e-30, device=place), torch.tensor([[0, -1], [-1, -1]], device=place))
    assert not got.any() and got[0].signbit().all() and not got[1].signbit().any()


@pytest.mark.parametrize("cast", ["the card's", "integer"])
def test_e4m3_rounds_to_even_and_saturates(place, cast, monkeypatch):
    if cast == "integer":
        monkeypatch.setattr(_rows, "_casts_to_e4m3", lambda arch: False)
    levels = torch.arange(127, dtype=torch.uint8).view(E4M3).float()
    ties = (levels[1:] + levels[:-1]) / 2
    beyond = torch.tensor([1e-40, 464, 465, 480, 1e30, INF])
    sizes = torch.cat([levels[1:], ties, ties.nextafter(levels[1:]), ties.nextafter(levels[:-1]), beyond])
    y = torch.cat([sizes, -sizes, torch.tensor([NAN])])[None]

    got = reduce_fused(y.to(place), None, torch.tensor([[0]], device=place), "e4m3")
    assert torch.equal(bits(got)[:, :-1], bits(y.clamp(-448, 448).to(E4M3))[:, :-1])
    assert got.float()[0, -1].isnan()


@pytest.mark.parametrize("scaled", [False, True])
def test_unused_rows_and_empty_slots_reach_nothing(place, scaled):
    row_of_slot = torch.tensor([[1, -1, 5], [2**32, -(2**32), -7], [2**31 - 1, 3, 4]], device=place)
    y = torch.tensor([NAN, 2, INF, 3, 4], device=place)[:, None].repeat(1, 16).requires_grad_()
    row_scales = torch.tensor([NAN, 1, INF, 1, 1], device=place, requires_grad=True)
    weights = torch.tensor([[1, NAN, INF], [NAN, NAN, NAN], [INF, 2, 3]], device=place, requires_grad=True)
    got = reduce_fused((y, row_scales) if scaled else y, weights, row_of_slot)
    got.backward(torch.tensor([1, NAN, 1], device=place)[:, None].repeat(1, 16))

    assert got.T.tolist() == [[2, 0, 18]] * 16
    assert y.grad.T.tolist() == [[0, 1, 0, 2, 3]] * 16
    assert weights.grad.tolist() == [[32, 0, 0], [0, 0, 0], [0, 48, 64]]
    assert not scaled or row_scales.grad.tolist() == [0, 32, 0, 96, 192]


@pytest.mark.parametrize(("weight_dtype", "index_dtype"), [(torch.bfloat16, torch.int16), (torch.float64, torch.int64)])
def test_strided_arguments_and_a_slice_as_out(place, weight_dtype, index_dtype):
    T, K, H = 3, 3, 33
    row_of_slot, L = draw_rows(T, K)
    y = torch.randn(H + 1, L, device=place).half()[1:].T
    weights = torch.randn(T, 2 * K, device=place).to(weight_dtype)[:, ::2]
    row_scales, wider = torch.randn(L, 2, device=place)[:, 1], y.new_full((T, H + 2), 7)
    out, columns_first = wider[:, 1:-1], row_of_slot.T.contiguous().T.to(place, index_dtype)

    assert reduce_fused((y, row_scales), weights, columns_first, out=out) is out
    assert_close(out, oracle(y.cpu(), weights.cpu(), row_of_slot, row_scales.cpu()))
    assert (wider[:, [0, -1]] == 7).all()


@pytest.mark.parametrize("wanted", [0, 1], ids=["x", "topk_weights"])
def test_one_gradient_alone_from_a_plain_sum(place, wanted):
    row_of_slot, L = draw_rows(3, 3)
    data = torch.randn(L, 16), torch.randn(3, 3)
    exact, inputs = [t.double().requires_grad_() for t in data], [t.to(place) for t in data]
    oracle(*exact, row_of_slot).sum().backward()
    inputs[wanted].requires_grad_()
    reduce_fused(*inputs, row_of_slot.to(place)).sum().backward()
    assert_close(inputs[wanted].grad, exact[wanted].grad)


@pytest.mark.parametrize(("T", "K", "L", "H"), [(0, 2, 70, 16), (2, 0, 3, 16), (2, 2, 0, 16), (2, 2, 4, 0)])
def test_empty_sizes(place, T, K, L, H):
    y, weights = (torch.ones(shape, device=place, requires_grad=True) for shape in [(L, H), (T, K)])
    got = reduce_fused(y, weights, torch.arange(T * K, device=place).view(T, K))
    got.backward(torch.ones_like(got))
    assert got.shape == (T, H) and not got.any() and not y.grad.any() and not weights.grad.any()


def test_out_may_be_the_input(place):
    rows = torch.randn(4, 40, device=place)
    want = rows.flip(0)
    assert reduce_fused(rows, None, torch.tensor([[3], [2], [1], [0]], device=place), out=rows) is rows
    assert torch.equal(rows, want)


def test_autograd_notices_that_out_was_overwritten(place):
    out = torch.ones(1, 16, device=place)
    product = out * torch.ones_like(out, requires_grad=True)
    reduce_fused(torch.ones_like(out), None, torch.tensor([[0]], device=place), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(4)}, ValueError, r"x must have shape \[L, H\], got \[4\]"),
        ({"x": torch.ones(4, 8).int()}, TypeError, "x must have dtype .* got torch.int32"),
        ({"x": (torch.ones(4, 8), torch.ones(3))}, ValueError, r"x_sf must have shape \[4\], got \[3\]"),
        ({"topk_weights": torch.ones(4)}, ValueError, r"topk_weights must have shape \[2, 2\], got \[4\]"),
        ({"topk_weights": torch.ones(2, 2, device="meta")}, ValueError, "topk_weights must be on cpu .* got meta"),
        ({"token_topk_to_pos": torch.ones(2, 2)}, TypeError, "token_topk_to_pos must have dtype"),
        ({"token_topk_to_pos": torch.ones(1, 4097).int()}, ValueError, "K, the slots of a token, .* got 4097"),
        ({"token_topk_to_pos": torch.ones(1).int().expand(2**30, 2)}, ValueError, "number of slots .* got 2147483648"),
        ({"sf": torch.ones(1), "x": torch.ones(4, 8, requires_grad=True)}, ValueError, "sf must be None unless"),
        ({"fp8_format": "e5m2"}, ValueError, "fp8_format must be .* got 'e5m2'"),
        ({"sf": torch.ones(1)}, ValueError, "sf must be None unless"),
        ({"sf": torch.ones(2), "fp8_format": "e4m3"}, ValueError, r"sf must have shape \[1\]"),
        ({"out": torch.ones(2, 9)}, ValueError, r"out must have shape \[2, 8\]"),
        ({"out": torch.ones(2, 8), "fp8_format": "e4m3"}, TypeError, "out must have dtype torch.float8_e4m3fn"),
        ({"out": torch.ones(2, 8), "x": torch.ones(4, 8, requires_grad=True)}, ValueError, "out must be None when"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"x": torch.ones(4, 8), "topk_weights": None, "token_topk_to_pos": torch.arange(4).view(2, 2)}
    with pytest.raises(error, match=message):
        reduce_fused(**arguments | change)


@pytest.mark.gpu
def test_rows_and_tokens_past_2_to_the_31_elements(device):
    T, H = 2**19 + 8, 4096
    y = torch.zeros(T, H, dtype=torch.bfloat16, device=device)
    y[-8:].normal_()
    weights = torch.full((T, 1), 2.0, device=device, requires_grad=True)
    got = reduce_fused(y.requires_grad_(), weights, torch.arange(T, dtype=torch.int32, device=device)[:, None])
    dy, dweights = torch.autograd.grad(got, (y, weights), y.detach())
    for result in got, dy:
        assert torch.equal(result[-8:], 2 * y[-8:]) and not result[:8].any()
    assert_close(dweights[-8:, 0], y[-8:].double().square().sum(1))


@pytest.mark.gpu
def test_a_captured_graph_follows_new_rows(device):
    (before, L), (after, _) = draw_rows(300, 8), draw_rows(300, 8)
    y, weights, row_of_slot = torch.randn(L, 2064, device=device), torch.randn(300, 8, device=device), before.to(device)
    reduce_fused(y, weights, row_of_slot)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = reduce_fused(y, weights, row_of_slot)
    row_of_slot.copy_(after)
    graph.replay()
    assert_close(got, oracle(y.cpu(), weights.cpu(), after))
