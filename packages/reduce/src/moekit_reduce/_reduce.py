"""`reduce_fused` and its gradients, on the row sum and the row copy."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional as F

from ._autograd import first_order, needs_grad
from ._checks import FLOATS, INDICES, check, overlaps
from ._launch import launch, wait_for_inputs
from ._replay import empty, replayed
from ._row_pieces import at, strided
from ._row_reference import is_filled, owners_reference
from ._rows import SUMMABLE, check_slots, sum_rows, sum_rows_backward
from ._runtime import cdiv, has_kernels
from ._trace import traceable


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
    terms = _Terms(y, topk_weights, token_topk_to_pos, row_scales, fp8_format, sf)
    if not fp8_format and needs_grad(y, topk_weights, row_scales, out):
        if out is not None:
            raise ValueError("out must be None when an argument requires a gradient, got a tensor")
        weights = topk_weights
        if row_scales is not None or sf is not None:  # which `_Reduce` does not see
            terms.check()
            weights = _slot_factors(terms)
        return _Reduce.apply(y, weights, token_topk_to_pos)
    if out is None:
        return _reduce(terms)
    terms.check()
    check("out", out, terms.shape, (terms.dtype,), y.device)
    if is_compiling() or overlaps(out, y, topk_weights, token_topk_to_pos, row_scales, sf):
        return out.copy_(_reduce(terms))
    torch.autograd.graph.increment_version(out)  # or a graph that saved it would not notice the overwrite
    return _reduce_into(terms, out)


class _Terms(NamedTuple):
    """What is summed, and into which format."""

    y: Tensor
    weights: Tensor | None
    row_of_slot: Tensor
    row_scales: Tensor | None = None
    fp8_format: str = ""
    scale: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_of_slot.shape[0], self.y.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8_format else self.y.dtype

    def check(self) -> None:
        if self.fp8_format not in ("", "e4m3"):
            raise ValueError(f"fp8_format must be '' or 'e4m3', got {self.fp8_format!r}")
        check("x", self.y, ("L", "H"), FLOATS if self.fp8_format else SUMMABLE)
        device = self.y.device
        check("token_topk_to_pos", self.row_of_slot, ("T", "K"), INDICES, device)
        check_slots(*self.row_of_slot.shape)
        if self.weights is not None:
            check("topk_weights", self.weights, self.row_of_slot.shape, SUMMABLE, device)
        if self.row_scales is not None:
            check("x_sf", self.row_scales, self.y.shape[:1], (torch.float32,), device)
        if self.scale is not None:
            if not self.fp8_format:
                raise ValueError("sf must be None unless fp8_format is 'e4m3', got fp8_format=''")
            check("sf", self.scale, (1,), (torch.float32,), device)

    def sum(self, out: Tensor) -> Tensor:
        row_scales = None if self.row_scales is None else self.row_scales.contiguous()
        return sum_rows(self.y, self.row_of_slot, self.weights, out, row_scales, self.scale)


@traceable(lambda terms: terms.y.new_empty(terms.shape, dtype=terms.dtype))
@replayed
def _reduce(terms: _Terms) -> Tensor:
    terms.check()
    return terms.sum(empty(terms.y, *terms.shape, dtype=terms.dtype))


_reduce_into = replayed(_Terms.sum)


def _slot_factors(terms: _Terms) -> Tensor:
    """The factor of each slot, as the kernel would form it, but where autograd sees both of its parts."""
    y, weights, row_of_slot, row_scales, *_ = terms
    assert row_scales is not None
    L, wide = y.shape[0], torch.promote_types(y.dtype, torch.float32)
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


@traceable(lambda row_of_slot, L: row_of_slot.new_empty(L, dtype=torch.int32))
def _find_owners(row_of_slot: Tensor, L: int) -> Tensor:
    (T, K), device, block = row_of_slot.shape, row_of_slot.device, 256
    if not has_kernels(row_of_slot):
        return owners_reference(row_of_slot, L)
    owners = torch.full((L,), -1, dtype=torch.int32, device=device)
    launch(_claim_rows_kernel, cdiv(T * K, block), device, strided(row_of_slot), owners, T, K, L, BLOCK=block)
    return owners


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, weights: Tensor | None, row_of_slot: Tensor) -> Tensor:
        out = _reduce(_Terms(y, weights, row_of_slot))
        ctx.save_for_backward(row_of_slot, weights, y if ctx.needs_input_grad[1] else None)
        ctx.L = y.shape[0] if ctx.needs_input_grad[0] else None
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        row_of_slot, weights, y = ctx.saved_tensors
        owners = None if ctx.L is None else _find_owners(row_of_slot, ctx.L)
        return *sum_rows_backward(dout, row_of_slot, owners, weights, y, ctx.L), None
