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


# What is compiled in: the dtype, H, and the layout.
VARIANTS = [
    (torch.bfloat16, 8208, "dense"),
    (torch.float16, 33, "sliced"),
    (torch.float32, 1, "sliced"),
    (torch.float32, 48, "transposed"),
    (torch.float8_e5m2, 33, "transposed"),
    (torch.int64, 16, "dense"),
]
ROUTINGS = {
    "T": st.integers(0, 4),
    "K": st.integers(1, 9),
    "padding": st.integers(0, 70),
    "seed": st.integers(0, 2**16),
}


@given(variant=st.sampled_from(VARIANTS), **ROUTINGS)
def test_rows_are_copied_bit_for_bit_and_padding_is_zero(place, put, variant, T, K, padding, seed):
    torch.manual_seed(seed)
    dtype, H, layout = variant
    *maps, token_of_row = draw_maps(T, K, padding, place)
    x = random_bits((T, H), dtype, place)
    assert_expanded(expand_to_fused(put(x, layout), put(maps[0], layout), maps[1]), x, token_of_row)


@given(variant=st.sampled_from(VARIANTS[:4]), **ROUTINGS)
def test_gradient(place, put, variant, T, K, padding, seed):
    torch.manual_seed(seed)
    dtype, H, layout = variant
    *maps, token_of_row = draw_maps(T, K, padding, place)
    x = torch.zeros(T, H, dtype=dtype, device=place, requires_grad=True)
    dout = (torch.rand(len(token_of_row), H) + 0.5).to(dtype).masked_fill(token_of_row[:, None] == T, float("nan"))
    expand_to_fused(x, *maps).backward(put(dout, layout))
    assert_close(x.grad, torch.zeros(T + 1, H).double().index_add(0, token_of_row, dout.double())[:T])


SCALED = [  # H, the columns to a scale, S, the scales' dtype, and whether they come back column-major
    (144, 128, 2, torch.float32, False),
    (1056, 32, 33, torch.float32, True),
    (144, 32, 2, torch.int32, True),
    (8208, 32, 257, torch.float32, False),
]


@given(variant=st.sampled_from(SCALED), **ROUTINGS)
def test_scales_move_with_their_rows(place, put, variant, T, K, padding, seed):
    torch.manual_seed(seed)
    H, channels, S, dtype, column_major = variant
    *maps, token_of_row = draw_maps(T, K, padding // 8, place)
    x, x_sf = random_bits((T, H), torch.float8_e4m3fn, place), put(random_bits((T, S), dtype, place), "transposed")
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


@pytest.mark.gpu
def test_rows_past_2_to_the_31_elements(device):
    T, K, H = 2**16 + 1, 8, 4096
    x = torch.randn(T, H, dtype=torch.bfloat16, device=device, requires_grad=True)
    row_of_slot = torch.arange(T * K, dtype=torch.int32, device=device).view(T, K)
    maps = row_of_slot, torch.nn.functional.pad(torch.zeros_like(row_of_slot).flatten(), (0, 1), value=-1)
    rows = expand_to_fused(x, *maps)
    assert torch.equal(rows[-2], x[-1]) and not rows[-1].any()
    assert torch.equal(torch.autograd.grad(rows, x, rows.detach())[0], K * x)

    x_sf = torch.randn(T, H // 128, device=device)
    rows, scales = expand_to_fused_with_sf((x.detach(), x_sf), 128, *maps, True)
    assert torch.equal(rows[-2], x[-1]) and torch.equal(scales[-2], x_sf[-1]) and not rows[-1].any()


def test_fp8_cannot_require_a_gradient():
    x = torch.ones(1, 16).to(torch.float8_e4m3fn).requires_grad_()
    with pytest.raises(TypeError, match="x must have 16 bits or more"):
        expand_to_fused(x, torch.tensor([[0]]), torch.tensor([0]))
