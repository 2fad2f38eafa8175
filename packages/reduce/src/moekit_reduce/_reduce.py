"""`reduce_fused` and its gradients, on the row sum and the row copy."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ._launch import launch, wait_for_inputs
from ._replay import empty, replayed
from ._rows import SUMMABLE, at, is_filled, strided, sum_rows, sum_rows_backward
from ._runtime import FLOATS, INDICES, cdiv, check, needs_grad, overlaps, target


def reduce_fused(
    x: Tensor | tuple[Tensor, Tensor],
    topk_weights: Tensor | None,
    token_topk_to_pos: Tensor,
    fp8_format: str = "",
    sf: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Sum each token's rows: `out[t] = sf * sum(topk_weights[t, k] * x_sf[row] * x[row])` over its K slots.

    The sum starts at +0 and takes the slots in order, each by one fp32 FMA (fp64 for fp64 `x`) whose factor is the
    weight times the row's scale. It is rounded once, to nearest even. Any tensor may be strided, and any size zero.

    Differentiable in `x`, `x_sf` and `topk_weights`, provided that no two slots name the same row. An FP8 result has no
    gradient.

    Args:
        x: The rows [L, H], or `(x, x_sf)` with an fp32 scale for each row, [L].
        topk_weights: [T, K] of any float dtype, or None for ones.
        token_topk_to_pos: The row of each slot, [T, K]. A slot whose row is outside [0, L) adds nothing.
        fp8_format: "e4m3" for a `float8_e4m3fn` result, which saturates at 448, or "" for `x`'s dtype.
        sf: fp32 [1], to scale an FP8 result.
        out: [T, H], to be overwritten and returned. Not for use with autograd.
    """
    if isinstance(x, tuple) and len(x) != 2:
        raise ValueError(f"x must be a tensor or a pair (x, x_sf), got a tuple of {len(x)}")
    y, row_scales = x if isinstance(x, tuple) else (x, None)
    weights, row_of_slot = topk_weights, token_topk_to_pos
    arguments = y, weights, row_of_slot, row_scales, fp8_format, sf
    if not fp8_format and needs_grad(y, weights, row_scales, out):
        _check(*arguments, out)
        if out is not None:
            raise ValueError("out must be None when an argument requires a gradient, got a tensor")
        if row_scales is not None:
            weights = _scale_weights(weights, row_scales, row_of_slot, y.dtype)
        return _Reduce.apply(y, weights, row_of_slot)
    if out is not None:
        _check(*arguments, out)
        if overlaps(out, y, weights, row_of_slot, row_scales, sf):
            return out.copy_(_reduce(*arguments, None))
        torch.autograd.graph.increment_version(out)  # or a graph that saved it would not notice the overwrite
    return _reduce(*arguments, out)


@replayed
def _reduce(
    y: Tensor,
    weights: Tensor | None,
    row_of_slot: Tensor,
    row_scales: Tensor | None,
    fp8_format: str,
    sf: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    dtype = _check(y, weights, row_of_slot, row_scales, fp8_format, sf, out)
    if out is None:
        out = empty(y, row_of_slot.shape[0], y.shape[1], dtype=dtype)
    return sum_rows(y, row_of_slot, weights, out, None if row_scales is None else row_scales.contiguous(), sf)


def _check(
    y: Tensor,
    weights: Tensor | None,
    row_of_slot: Tensor,
    row_scales: Tensor | None,
    fp8_format: str,
    sf: Tensor | None,
    out: Tensor | None,
) -> torch.dtype:
    """Returns the result's dtype."""
    if fp8_format not in ("", "e4m3"):
        raise ValueError(f"fp8_format must be '' or 'e4m3', got {fp8_format!r}")
    check("x", y, ("L", "H"), FLOATS if fp8_format else SUMMABLE)
    (L, H), device, dtype = y.shape, y.device, torch.float8_e4m3fn if fp8_format else y.dtype
    check("token_topk_to_pos", row_of_slot, ("T", "K"), INDICES, device)
    T, K = row_of_slot.shape
    if weights is not None:
        check("topk_weights", weights, (T, K), SUMMABLE, device)
    if row_scales is not None:
        check("x_sf", row_scales, (L,), (torch.float32,), device)
    if sf is not None:
        if not fp8_format:
            raise ValueError("sf must be None unless fp8_format is 'e4m3', got fp8_format=''")
        check("sf", sf, (1,), (torch.float32,), device)
    if out is not None:
        check("out", out, (T, H), (dtype,), device)
    return dtype


def _scale_weights(weights: Tensor | None, row_scales: Tensor, row_of_slot: Tensor, dtype: torch.dtype) -> Tensor:
    """The factor of each slot, as the kernel would form it, but where autograd sees both of its parts."""
    L, wide = len(row_scales), torch.promote_types(dtype, torch.float32)
    rows = row_of_slot.long().where(is_filled(row_of_slot, L), L)
    factors = F.pad(row_scales.to(wide), (0, 1)).gather(0, rows.flatten()).view(rows.shape)
    return factors if weights is None else weights.to(wide) * factors


@triton.jit(do_not_specialize=["T", "K", "L"])
def _claim_rows_kernel(
    row_of_slot: tl.tuple, owners: tl.tensor, T: tl.tensor, K: tl.tensor, L: tl.tensor, BLOCK: tl.constexpr
) -> None:
    wait_for_inputs()
    slots = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tokens = slots // K
    rows = tl.load(at(row_of_slot, tokens, slots % K), mask=tokens < T, other=-1)
    tl.store(owners + rows, tokens, mask=(rows >= 0) & (rows < L))


def _find_owners(row_of_slot: Tensor, L: int) -> Tensor | None:
    """The token of each row, or -1. The reference has no need of them."""
    (T, K), device, block = row_of_slot.shape, row_of_slot.device, 256
    if target(device).family == "reference":
        return None
    owners = torch.full((L,), -1, dtype=torch.int32, device=device)
    launch(_claim_rows_kernel, cdiv(T * K, block), device, strided(row_of_slot), owners, T, K, L, BLOCK=block)
    return owners


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, weights: Tensor | None, row_of_slot: Tensor) -> Tensor:
        ctx.save_for_backward(row_of_slot, weights, y if ctx.needs_input_grad[1] else None)
        ctx.L = len(y) if ctx.needs_input_grad[0] else None
        return _reduce(y, weights, row_of_slot, None, "", None, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        row_of_slot, weights, y = ctx.saved_tensors
        owners = None if ctx.L is None else _find_owners(row_of_slot, ctx.L)
        return *sum_rows_backward(dout, row_of_slot, owners, weights, y, ctx.L), None
