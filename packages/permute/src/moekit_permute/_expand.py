"""TileKernels' gathers, whose caller already has the row of each slot."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._checks import INDICES, check
from ._launch import launch, wait_for_inputs
from ._move import COPYABLE, expand
from ._row_pieces import as_bytes, copy_token, filled_slots, padding_rows, strided, zero_rows
from ._row_reference import copy_rows_reference
from ._rows import check_slots, copy_programs, copy_tile
from ._runtime import cdiv, has_kernels
from ._trace import traceable


def expand_to_fused(x: Tensor, token_topk_to_pos: Tensor, pos_to_expert: Tensor) -> Tensor:
    """Copy each token to the rows that its slots name, in a new [L, H]. Differentiable in `x`.

    Args:
        x: The tokens [T, H], with any strides.
        token_topk_to_pos: The row of each slot, [T, K]. A slot whose row is outside [0, L) is skipped.
        pos_to_expert: [L]. Negative at the rows that no slot names, which become zero; every other row is named once.
    """
    _check(x, token_topk_to_pos, pos_to_expert)
    return expand(x, token_topk_to_pos, pos_to_expert.contiguous(), pos_to_expert.shape[0])


def expand_to_fused_with_sf(
    x: tuple[Tensor, Tensor],
    num_per_channels: int,
    token_topk_to_pos: Tensor,
    pos_to_expert: Tensor,
    use_tma_aligned_col_major_sf: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `expand_to_fused`, for quantised tokens and their scales together, in one launch and with no gradient.

    Args:
        x: `(x, x_sf)`: the tokens [T, H], and S = ceil(H / num_per_channels) scales for each. These are fp32 [T, S], or
            int32 [T, ceil(S / 4)] with four ue8m0 scales to a word.
        num_per_channels: The columns that share a scale: 32 or 128.
        use_tma_aligned_col_major_sf: Return the scales with strides (1, L rounded up to 4). int32 scales require it.
    """
    if not isinstance(x, tuple) or len(x) != 2:
        raise TypeError(f"x must be a pair (x, x_sf), got {type(x).__name__}")
    data, scales = x
    _check(data, token_topk_to_pos, pos_to_expert)
    (T, H), device = data.shape, data.device
    if num_per_channels not in (32, 128):
        raise ValueError(f"num_per_channels must be 32 or 128, got {num_per_channels!r}")
    check("x_sf", scales, dtypes=(torch.float32, torch.int32), device=device)
    packed = scales.dtype == torch.int32
    if packed and not use_tma_aligned_col_major_sf:
        raise ValueError("use_tma_aligned_col_major_sf must be True for int32 x_sf, got False")
    S = cdiv(H, int(num_per_channels) * (4 if packed else 1))
    check("x_sf", scales, (T, S))
    return _expand_scaled(data, scales, token_topk_to_pos, pos_to_expert, bool(use_tma_aligned_col_major_sf))


def _empty_rows(x: Tensor, scales: Tensor, _: Tensor, owners: Tensor, column_major: bool) -> tuple[Tensor, Tensor]:
    L, S = owners.shape[0], scales.shape[1]
    return x.new_empty(L, x.shape[1]), scales.new_empty_strided((L, S), (1, cdiv(L, 4) * 4) if column_major else (S, 1))


@traceable(_empty_rows)
def _expand_scaled(
    x: Tensor, scales: Tensor, row_of_slot: Tensor, owners: Tensor, column_major: bool
) -> tuple[Tensor, Tensor]:
    check_slots(*row_of_slot.shape)
    out, out_scales = _empty_rows(x, scales, row_of_slot, owners, column_major)
    if not has_kernels(x):
        copy_rows_reference(x, row_of_slot, out)
        copy_rows_reference(scales, row_of_slot, out_scales)
        return out, out_scales
    (T, K), (L, H), S = row_of_slot.shape, out.shape, scales.shape[1]
    matrices = map(strided, (as_bytes(x), scales, row_of_slot, as_bytes(out), out_scales))
    arguments = *matrices, owners.contiguous(), T, K, L, H, S
    tile = copy_tile(H, x.itemsize, dot=False)
    launch(
        _expand_scaled_kernel, copy_programs(T, L), x.device, *arguments, THREADS=32 * tile.warps, **tile.constants(K)
    )
    return out, out_scales


def _check(x: Tensor, token_topk_to_pos: Tensor, pos_to_expert: Tensor) -> None:
    check("x", x, ("T", "H"), COPYABLE)
    check("token_topk_to_pos", token_topk_to_pos, (x.shape[0], "K"), INDICES, x.device)
    check("pos_to_expert", pos_to_expert, ("L",), INDICES, x.device)


@triton.jit(do_not_specialize=["T", "K", "L", "S"])
def _expand_scaled_kernel(
    x: tl.tuple,
    scales: tl.tuple,
    row_of_slot: tl.tuple,
    out: tl.tuple,
    out_scales: tl.tuple,
    owners: tl.tensor,
    T: tl.tensor,
    K: tl.tensor,
    L: tl.tensor,
    H: tl.tensor,
    S: tl.tensor,
    THREADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    wait_for_inputs()
    slots, padding = filled_slots(row_of_slot, T, K, L, tl.program_id(0), SLOTS), padding_rows(owners, L)
    zero_rows(out, padding, H, COLUMNS)
    zero_rows(out_scales, padding, S, THREADS)
    copy_token(x, out, None, None, slots, H, COLUMNS, DEPTH)
    copy_token(scales, out_scales, None, None, slots, S, THREADS, DEPTH)
