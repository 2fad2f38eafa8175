"""`expand_to_fused`, with and without scales, against indexing by the token of each row."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moekit_permute import expand_to_fused, expand_to_fused_with_sf
from testing.checks import assert_close


def draw_maps(T, K, padding, device):
    """The row of each slot, with about half of them empty; the expert of each row; and its token, or T for padding."""
    slots = (torch.rand(T * K) < 0.5).nonzero()[:, 0]
    L = len(slots) + padding
    rows = torch.randperm(L)[: len(slots)]
    row_of_slot = torch.tensor([-1, L, 2**31 - 1]).repeat(T * K)[: T * K].index_put((slots,), rows).view(T, K)
    token_of_row = torch.full((L,), T).index_put((rows,), slots // K)
    return row_of_slot.to(device, torch.int32), torch.where(token_of_row < T, 0, -1).to(device), token_of_row


def bits(matrix):
    return matrix.detach().cpu().flatten().contiguous().view(torch.uint8).view(*matrix.shape, matrix.itemsize)


def assert_expanded(got, x, token_of_row):
    assert got.dtype == x.dtype
    assert torch.equal(bits(got), torch.nn.functional.pad(bits(x), (0, 0, 0, 0, 0, 1))[token_of_row])


def random_bits(shape, dtype, device):
    """Every kind of NaN and subnormal, which a copy must keep."""
    return torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype)[..., 0].to(device)


@given(
    T=st.integers(0, 4),
    K=st.integers(1, 9),
    H=st.sampled_from([1, 33, 8208]),
    padding=st.sampled_from([0, 3, 70]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float8_e5m2, torch.int64]),
)
def test_rows_are_copied_bit_for_bit_and_padding_is_zero(place, T, K, H, padding, dtype):
    torch.manual_seed(T * K + H)
    *maps, token_of_row = draw_maps(T, K, padding, place)
    x = random_bits((T, H), dtype, place)
    assert_expanded(expand_to_fused(x, *maps), x, token_of_row)


def test_gradient(place):
    *maps, token_of_row = draw_maps(4, 6, 3, place)
    x = torch.randn(4, 48, device=place).bfloat16().requires_grad_()
    dout = torch.randn(len(token_of_row), 48).bfloat16().masked_fill(token_of_row[:, None] == 4, float("nan"))
    expand_to_fused(x, *maps).backward(dout.to(place))
    assert_close(x.grad, torch.zeros(5, 48).double().index_add(0, token_of_row, dout.double())[:4])


@pytest.mark.parametrize(
    ("H", "channels", "S", "dtype", "column_major"),
    [
        (144, 128, 2, torch.float32, False),
        (1056, 32, 33, torch.float32, True),
        (144, 32, 2, torch.int32, True),
        (8208, 32, 257, torch.float32, False),
    ],
)
@pytest.mark.parametrize("T", [0, 3])
def test_scales_move_with_their_rows(place, T, H, channels, S, dtype, column_major):
    *maps, token_of_row = draw_maps(T, 3, 5, place)
    x, x_sf = random_bits((T, H), torch.float8_e4m3fn, place), random_bits((S, T), dtype, place).T
    out, out_sf = expand_to_fused_with_sf((x, x_sf), channels, *maps, column_major)
    assert_expanded(out, x, token_of_row)
    assert_expanded(out_sf, x_sf, token_of_row)
    assert out_sf.stride() == ((1, -(-len(out) // 4) * 4) if column_major else (S, 1))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 64)}, TypeError, "x must be a pair"),
        ({"x": (torch.ones(2, 64), torch.ones(2, 1))}, ValueError, r"x_sf must have shape \[2, 2\], got \[2, 1\]"),
        ({"x": (torch.ones(2, 64), torch.ones(2, 1).int())}, ValueError, "use_tma_aligned_col_major_sf must be True"),
        ({"num_per_channels": 64}, ValueError, "num_per_channels must be 32 or 128, got 64"),
        ({"token_topk_to_pos": torch.ones(3, 1).int()}, ValueError, r"token_topk_to_pos must have shape \[2, K\]"),
        ({"pos_to_expert": torch.ones(2)}, TypeError, "pos_to_expert must have dtype"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"x": (torch.ones(2, 64), torch.ones(2, 2)), "num_per_channels": 32}
    maps = {"token_topk_to_pos": torch.arange(2)[:, None], "pos_to_expert": torch.arange(2)}
    with pytest.raises(error, match=message):
        expand_to_fused_with_sf(**arguments | maps | change)


def test_fp8_cannot_require_a_gradient():
    x = torch.ones(1, 16).to(torch.float8_e4m3fn).requires_grad_()
    with pytest.raises(TypeError, match="x must have 16 bits or more"):
        expand_to_fused(x, torch.tensor([[0]]), torch.tensor([0]))
