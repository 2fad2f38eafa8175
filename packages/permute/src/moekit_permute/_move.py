"""Moves rows into a layout and back, under autograd. Each direction is the other's gradient."""

from typing import Any

import torch
from torch import Tensor

from ._autograd import autocast, first_order, needs_grad
from ._checks import INDICES, check
from ._layout import Layout, count_rows, locate
from ._replay import empty, replayed
from ._rows import SUMMABLE, check_slots, copy_rows, sum_rows, sum_rows_backward
from ._trace import traceable

COPYABLE = (*SUMMABLE, torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8, torch.int8, *INDICES)


def to_experts(x: Tensor, layout: Layout) -> Tensor:
    """Every gather: tokens [T, H] to rows [L, H]."""
    check("indices", layout.indices, (x.shape[0] * layout.top_k,))
    L = count_rows(layout)
    return expand(autocast(x)[0], *locate(layout, L, True), L)


def to_tokens(y: Tensor, weights: Tensor | None, layout: Layout) -> Tensor:
    """Every scatter: rows [L, H] to tokens [T, H]."""
    if weights is not None:
        check("weights", weights, layout.indices.shape, SUMMABLE, y.device)
        weights = autocast(weights)[0].view(-1, layout.top_k)
    (y,) = autocast(y)
    row_of_slot, owners = locate(layout, y.shape[0], needs_grad(y))
    if needs_grad(y, weights):
        return _Scatter.apply(y, weights, row_of_slot, owners)
    return _scatter(y, weights, row_of_slot)


def expand(x: Tensor, row_of_slot: Tensor, owners: Tensor | None, L: int) -> Tensor:
    if not needs_grad(x):
        return _expand(x, row_of_slot, owners, L)
    if x.dtype not in SUMMABLE:
        raise TypeError(f"x must have 16 bits or more to require a gradient, got {x.dtype}")
    return _Expand.apply(x, row_of_slot, owners, L)


@traceable(lambda x, row_of_slot, owners, L: x.new_empty(L, x.shape[1]))
@replayed
def _expand(x: Tensor, row_of_slot: Tensor, owners: Tensor | None, L: int) -> Tensor:
    check_slots(*row_of_slot.shape)
    out = empty(x, L, x.shape[1])
    copy_rows(x, row_of_slot, owners, out)
    return out


@traceable(lambda y, weights, row_of_slot: y.new_empty(row_of_slot.shape[0], y.shape[1]))
@replayed
def _scatter(y: Tensor, weights: Tensor | None, row_of_slot: Tensor) -> Tensor:
    out = empty(y, row_of_slot.shape[0], y.shape[1])
    return sum_rows(y, row_of_slot, weights, out, round_products=weights is not None)


class _Expand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, row_of_slot: Tensor, owners: Tensor | None, L: int) -> Tensor:
        ctx.save_for_backward(row_of_slot)
        return _expand(x, row_of_slot, owners, L)

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return _scatter(dout, None, *ctx.saved_tensors), None, None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, weights: Tensor | None, row_of_slot: Tensor, owners: Tensor | None) -> Tensor:
        ctx.save_for_backward(row_of_slot, owners, weights, y if ctx.needs_input_grad[1] else None)
        ctx.L = y.shape[0] if ctx.needs_input_grad[0] else None
        return _scatter(y, weights, row_of_slot)

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        row_of_slot, owners, weights, y = ctx.saved_tensors
        return *sum_rows_backward(dout, row_of_slot, owners, weights, y, ctx.L), None, None
