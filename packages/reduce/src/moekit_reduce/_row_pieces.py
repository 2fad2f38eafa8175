"""What the kernels that move rows are made of. moekit-permute links to this file.

They take each matrix as a tuple of its pointer and its two strides.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# A list of this length has an entry in each lane of a warp, so that picking one takes a single instruction.
LANES = tl.constexpr(32)


def strided(matrix: Tensor | None) -> tuple[Any, ...] | None:
    """`matrix` as kernels take it."""
    return None if matrix is None else (matrix, *matrix.stride())


def as_bytes(matrix: Tensor) -> Tensor:
    """FP8 as plain bytes: on some cards Triton refuses even a pointer to it."""
    return matrix.view(torch.uint8) if matrix.itemsize == 1 else matrix


def count_rows(*matrices: Tensor | None) -> int:
    return next(matrix.shape[0] for matrix in matrices if matrix is not None)


@triton.jit
def at(matrix: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return matrix[0] + row.to(tl.int64) * matrix[1] + column.to(tl.int64) * matrix[2]


@triton.jit
def within(columns: tl.tensor, width: tl.tensor, row_exists: tl.tensor) -> tl.tensor:
    return columns < tl.where(row_exists, width, 0)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)


@triton.jit
def _select(rows: tl.tensor, chosen: tl.tensor) -> tl.tuple:
    """A selection of `rows`: all of them, each one's rank among the chosen (or -1), and how many are chosen."""
    ones = chosen.to(tl.int32)
    return rows, tl.where(chosen, tl.cumsum(ones, 0) - 1, -1), tl.sum(ones, 0)


@triton.jit
def pick(values: tl.tensor, ranks: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The value with this rank, or -1 if the selection is not that long."""
    return tl.max(tl.where(ranks == rank, values, -1), 0)


@triton.jit
def filled_slots(
    row_of_slot: tl.tuple, T: tl.tensor, K: tl.tensor, L: tl.tensor, token: tl.tensor, SLOTS: tl.constexpr
) -> tl.tuple:
    """Selects the token's rows. Loops visit only these, so an empty slot costs neither registers nor arithmetic."""
    choices = tl.arange(0, SLOTS)
    rows = tl.load(at(row_of_slot, token, choices), mask=within(choices, K, token < T), other=-1)
    return _select(rows.to(L.dtype), (rows >= 0) & (rows < L))


@triton.jit
def padding_rows(owners: tl.tensor, L: tl.tensor) -> tl.tuple:
    """Selects this program's share of the padding. Rows are dealt out in turn, since padding comes in long runs."""
    rows = tl.program_id(0) + tl.arange(0, LANES).to(tl.int64) * tl.num_programs(0)
    return _select(rows.to(L.dtype), tl.load(owners + rows, mask=rows < L, other=0) < 0)


@triton.jit
def zero_rows(out: tl.tuple, selection: tl.tuple, H: tl.tensor, COLUMNS: tl.constexpr) -> None:
    rows, ranks, count = selection
    for rank in range(count):
        row = pick(rows, ranks, rank)
        for start in range(0, H, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            tl.store(at(out, row, columns), 0, mask=columns < H)


@triton.jit
def copy_token(
    x: tl.tuple,
    out: tl.tuple,
    weights: tl.tuple,
    y: tl.tuple,
    slots: tl.tuple,
    H: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Writes this program's token to its rows of `out`, and returns its dot product with each of its rows of `y`.

    Any of `out`, `weights` and `y` may be None.
    """
    token = tl.program_id(0)
    rows, ranks, count = slots
    dots = tl.zeros(ranks.shape, tl.float64 if x[0].dtype.element_ty == tl.float64 else tl.float32)
    for start in range(0, H, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values = tl.load(at(x, token, columns), mask=within(columns, H, count > 0), other=0)
        for first in range(0, count, DEPTH):
            loaded: tl.tuple = ()
            for i in tl.static_range(DEPTH):
                row = pick(rows, ranks, first + i)
                mask = within(columns, H, row >= 0)
                partner = values if y is None else tl.load(at(y, row, columns), mask=mask, other=0)
                loaded += ((row, mask, partner, load_weight(weights, token, ranks, first + i)),)
            for i in tl.static_range(DEPTH):
                row, mask, partner, weight = loaded[i]
                if out is not None:
                    result = values if weights is None else widen(values) * weight.to(dots.dtype)
                    tl.store(at(out, row, columns), result, mask=mask, eviction_policy="evict_first")
                if y is not None:
                    dots += tl.where(ranks == first + i, tl.sum(widen(values) * widen(partner), 0), 0)
    return dots


@triton.jit
def load_weight(weights: tl.tuple, token: tl.tensor, ranks: tl.tensor, rank: tl.tensor) -> tl.tensor:
    if weights is None:
        weight = tl.full((), 1, tl.float32)
    else:
        k = pick(tl.arange(0, ranks.shape[0]), ranks, rank)
        weight = tl.load(at(weights, token, k), mask=k >= 0)
    return weight


@triton.jit
def encode_e4m3(values: tl.tensor) -> tl.tensor:
    """The bytes of fp32 `values` as e4m3, rounded to nearest even and saturated."""
    size = tl.minimum(tl.abs(values), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # fp32 steps by 2**-9 there, as these do
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(values == values, sign | tl.where(size < 2.0**-6, subnormal, normal), 0x7F).to(tl.uint8)
