"""The small ops of `megablocks.ops` that prepare a permutation."""

import torch
from torch import Tensor

from ._checks import INDICES, check, check_int
from ._router import MAX_EXPERTS
from ._runtime import cdiv, has_kernels
from ._sort import count, counting_sort
from ._tiles import MAX_TILE_SLOTS, sort_tile_of
from ._trace import traceable

DIGIT_BITS = 11  # three passes for a 32-bit key
MAX_BINS = 2**20  # a histogram takes a pass for every MAX_EXPERTS


def sort_reference(x: Tensor, end_bit: int) -> tuple[Tensor, Tensor]:
    keys = x if end_bit == 8 * x.itemsize else x & ((1 << end_bit) - 1)
    order = keys.argsort(stable=True)
    return x[order], order.to(x.dtype)


def sort(x: Tensor, end_bit: int | None = None) -> tuple[Tensor, Tensor]:
    """Sort integers `x` [N] stably by their bits below `end_bit`. Returns the values and their sources, in x's dtype.

    By default all bits count, and negative values come first. Each 11 bits take a pass, so give `end_bit` if you can.
    """
    check("x", x, ("N",), INDICES)
    check_int(f"the length of x, whose indices are {x.dtype},", x.numel(), 0, 2**15 if x.itemsize == 2 else 2**31 - 1)
    end_bit = 8 * x.itemsize if end_bit is None else end_bit
    end_bit = check_int("end_bit", end_bit, 0, 8 * x.itemsize)
    return _sort(x, end_bit)


@traceable(lambda x, _: (x.new_empty(x.shape), x.new_empty(x.shape)))
def _sort(x: Tensor, end_bit: int) -> tuple[Tensor, Tensor]:
    if not has_kernels(x):
        return sort_reference(x, end_bit)
    x, order = x.contiguous(), None
    for shift in range(0, max(end_bit, 1), DIGIT_BITS):
        moved = torch.empty_like(x)
        sources = counting_sort(x, 1 << min(DIGIT_BITS, end_bit - shift), x, moved, shift).slot_of_row
        x, order = moved, sources if order is None else order.index_select(0, sources)
    assert order is not None
    return x, order.to(x.dtype)


def histogram_reference(x: Tensor, max_val: int) -> Tensor:
    x = x.long()
    counted = (x >= 0) & (x < max_val)
    counts = x.new_zeros((*x.shape[:-1], max_val), dtype=torch.int32)
    return counts.scatter_add(-1, x.where(counted, 0), counted.int())


def histogram(x: Tensor, max_val: int) -> Tensor:
    """How often each of 0 to max_val - 1 occurs in `x` [N], or in each row of `x` [B, N], as int32."""
    _check_rows(x)
    check_int("the length of x", x.shape[-1], 0)
    return _histogram(x, check_int("max_val", max_val, 1, MAX_BINS))


@traceable(lambda x, max_val: x.new_empty((*x.shape[:-1], max_val), dtype=torch.int32))
def _histogram(x: Tensor, max_val: int) -> Tensor:
    if not has_kernels(x):
        return histogram_reference(x, max_val)
    if max_val > MAX_EXPERTS:
        windows = range(0, max_val, MAX_EXPERTS)
        return torch.cat([_histogram(x.long() - first, min(max_val - first, MAX_EXPERTS)) for first in windows], -1)
    rows, N = x.shape[:-1], x.shape[-1]
    table = count(x.contiguous(), N, max_val, sort_tile_of(MAX_TILE_SLOTS, max_val), sequences=rows.numel())
    return table.view(*rows, cdiv(N, MAX_TILE_SLOTS), max_val).sum(-2, dtype=torch.int32)


def inclusive_cumsum(x: Tensor, dim: int) -> Tensor:
    """Running totals of `x` [N], or along `dim` = 1 of `x` [B, N], in x's own dtype."""
    _check_rows(x)
    if x.ndim == 2 and dim not in (1, -1):
        raise ValueError(f"dim must be 1 when x has two dimensions, got {dim}")
    return x.cumsum(-1, dtype=x.dtype)


def exclusive_cumsum(x: Tensor, dim: int) -> Tensor:
    """As `inclusive_cumsum`, but each total stops short of its own element."""
    return inclusive_cumsum(x, dim).sub_(x)


def round_up(x: Tensor, value: int) -> Tensor:
    """Each integer of `x`, raised to a multiple of `value`."""
    check("x", x, dtypes=INDICES)
    value = check_int("value", value, 1, torch.iinfo(x.dtype).max)
    return x - x % -value


def _check_rows(x: Tensor) -> None:
    check("x", x, dtypes=INDICES)
    if x.ndim not in (1, 2):
        raise ValueError(f"x must have shape [N] or [B, N], got {list(x.shape)}")
