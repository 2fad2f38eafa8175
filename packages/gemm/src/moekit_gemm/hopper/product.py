"""What one launch computes, and how its tiles are shared out, on which all roles must agree.

A tile is three rows of four blocks. Each consumer takes a row and a half, and numbers its six blocks so:

    consumer 0:   0 1 2 3        consumer 1:   . . . .
                  . . . .                      0 1 2 3
                  4 5 . .                      . . 4 5

A tile may lack its third row, and a narrow one its right half; the tensor cores then skip those blocks.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .blocks import BLOCK


class Product(NamedTuple):
    """`out = A @ B` for each expert. Matrices are descriptors from `blocks`, and what a product lacks is None."""

    a: gl.tensor  # None if gathered from x
    b: gl.tensor
    out: gl.tensor
    h: gl.tensor  # the gate's input: written by a gated product, read by its gradient
    dh: gl.tensor
    up: gl.tensor  # the up half of B, if `b` is only the gate half
    more_a: gl.tensor  # a second pair of operands, whose stages follow those of the first
    more_b: gl.tensor
    bias: gl.tensor
    x: gl.tensor
    x_stride: gl.tensor
    slots: gl.tensor
    slot_count: gl.tensor
    weights: gl.tensor  # of each slot; their presence makes this the gate's gradient
    dweights: gl.tensor
    a_width: gl.tensor
    more_steps: gl.tensor
    out_width: gl.tensor
    TOP_K: gl.constexpr
    GATE: gl.constexpr
    OVER_ROWS: gl.constexpr  # a weight gradient: the sum runs over an expert's rows
    TRANSPOSED: gl.constexpr  # the [E, ...] matrix, be it B or the result, has its last two dimensions swapped
    GATED: gl.constexpr  # each pair of B's blocks makes one of the result
    NARROW: gl.constexpr  # the last column of tiles needs only two of B's four blocks


@gluon.jit
def tile_width(p: gl.tuple) -> gl.tensor:
    return 2 * BLOCK if p.GATED else 4 * BLOCK


@gluon.jit
def is_narrow(p: gl.tuple, tile: gl.tuple) -> gl.tensor:
    return p.out_width - tile.n * tile_width(p) <= tile_width(p) // 2


@gluon.jit
def steps(tile: gl.tuple) -> gl.tensor:
    """Stages of the first pair of operands. An empty sum takes one, of zeros."""
    return gl.maximum(gl.cdiv(tile.k_end - tile.k, BLOCK), 1)


@gluon.jit
def all_steps(p: gl.tuple, tile: gl.tuple) -> gl.tensor:
    return steps(tile) if p.more_a is None else steps(tile) + gl.where(tile.k_end > 0, p.more_steps, 0)


@gluon.jit
def in_h(p: gl.tuple, part: gl.constexpr, column: gl.tensor) -> gl.tuple:
    """The part and the column at which `h` has either block of the pair that makes this column of the activation."""
    if p.GATE.interleaved:  # the pair is then 128 adjacent columns, and not 64 each of gate and up
        return 0, 2 * column + part * BLOCK
    else:
        return part, column


@gluon.jit
def in_b(p: gl.tuple, tile: gl.tuple, j: gl.constexpr) -> gl.tuple:
    """The part and the column of the tile's `j`th block of B."""
    if p.GATED:
        return in_h(p, j % 2, (2 * tile.n + j // 2) * BLOCK)
    else:
        return 0, (4 * tile.n + j) * BLOCK


@gluon.jit
def loans(p: gl.tuple, tile: gl.tuple) -> gl.tensor:
    """Stages lent for results."""
    if p.weights is not None:
        return gl.where(has_third_row(tile), 6, 4)
    elif p.h is not None:
        return gl.where(has_third_row(tile), 3, 2)
    else:
        return 1 if p.GATED else 2


@gluon.jit
def has_third_row(tile: gl.tuple) -> gl.tensor:
    return tile.m_end - tile.m > 2 * BLOCK


@gluon.jit
def corner(p: gl.tuple, tile: gl.tuple, consumer: gl.constexpr, i: gl.tensor) -> gl.tuple:
    """The first row and column of a consumer's `i`th block of the result."""
    HALF: gl.constexpr = 1 if p.GATED else 2  # blocks in half a row
    row = gl.where(i < 2 * HALF, consumer, 2)
    column = gl.where(i < 2 * HALF, i, (consumer - 2) * HALF + i)
    return tile.m + row * BLOCK, (tile.n * 2 * HALF + column) * BLOCK
