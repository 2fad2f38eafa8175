"""Moves a program's tile [TOKENS, COLUMNS] of logits between memory and registers.

Triton would spread a row over as many threads as it can, and every reduction along it would be mostly shuffles. So the
tile is addressed as a stack of narrow strips, which leaves each token to a few threads. Putting the strips side by
side again only renames registers.
"""

import triton
import triton.language as tl

from ._on_chip import padded


@triton.jit
def token_at(place: tl.tensor, T: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Places past the end repeat the last token, and store what it stores, so that none needs a mask."""
    return tl.minimum(tl.program_id(0) * TILE.tokens + place, T - 1).to(tl.int64)


@triton.jit
def expert_at(column: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """A column's expert, and whether it has one: each group is padded to a power of two."""
    SIZE: tl.constexpr = R.E // R.groups
    if R.groups == 1 or SIZE == padded(SIZE):
        return column, column < R.E
    else:
        expert = column // padded(SIZE) * SIZE + column % padded(SIZE)
        return expert, (column % padded(SIZE) < SIZE) & (expert < R.E)


@triton.jit
def _strips(T: tl.tensor, R: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    line = tl.arange(0, TILE.strips * TILE.tokens)[:, None]
    expert, real = expert_at(line // TILE.tokens * TILE.width + tl.arange(0, TILE.width)[None, :], R)
    return token_at(line % TILE.tokens, T, TILE), expert, real


@triton.jit
def _side_by_side(stack: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    strips = stack.reshape(TILE.strips, TILE.tokens, TILE.width)
    return strips.permute(1, 0, 2).reshape(TILE.tokens, TILE.strips * TILE.width)


@triton.jit
def load_logits(logits: tl.tensor, T: tl.tensor, R: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    token, expert, real = _strips(T, R, TILE)
    return _side_by_side(tl.load(logits + token * R.E + expert, mask=real, other=float("-inf")), TILE)


@triton.jit
def load_bias(bias: tl.tensor, T: tl.tensor, R: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """A copy for each token. A single row, broadcast, would impose its own layout on the tile."""
    _, expert, real = _strips(T, R, TILE)
    return _side_by_side(tl.load(bias + expert, mask=real, other=0), TILE)


@triton.jit
def store_logits(logits: tl.tensor, tile: tl.tensor, T: tl.tensor, R: tl.constexpr, TILE: tl.constexpr) -> None:
    token, expert, real = _strips(T, R, TILE)
    stack = tile.reshape(TILE.tokens, TILE.strips, TILE.width).permute(1, 0, 2).reshape(expert.shape)
    tl.store(logits + token * R.E + expert, stack, mask=real)
