"""Turns a ticket, a number from 0 up, into a tile of the result. Both families of kernels schedule this way.

Tiles follow from `offsets` on the device, so the host never learns how many rows an expert has.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# Tiles go down a band of at most this many before they move right, so that those in flight share operands in L2.
BAND = tl.constexpr(16)


class Groups(NamedTuple):
    """Expert e of `experts` owns rows `offsets[e]` to `offsets[e + 1]` of `rows`."""

    offsets: tl.tensor
    experts: tl.tensor
    rows: tl.tensor
    spare: tl.tensor  # 1 to schedule the rows before and after all experts too, as groups -1 and E; else 0


class Tile(NamedTuple):
    """Rows `m` to `m_end` of the result in its `n`th column of tiles, summed from `k` to `k_end`.

    A ticket past the last tile gets one with no rows.
    """

    expert: tl.tensor
    m: tl.tensor
    m_end: tl.tensor
    n: tl.tensor
    k: tl.tensor
    k_end: tl.tensor


@triton.jit
def row_tile(
    ticket: tl.tensor,
    cursor: tl.tuple,
    lanes: tl.tensor,
    groups: tl.tuple,
    inner: tl.tensor,
    across: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tuple:
    """A tile of `rows @ w[e]`, whose result is `across` tiles wide, and the cursor from which to find any later one.

    A cursor holds a group and its first ticket. The search looks at one group in each of `lanes` at a time.
    """
    group, first = cursor
    counts = _tiles_down(group + lanes, groups, BLOCK * BLOCKS) * across
    while (ticket >= first + tl.sum(counts, 0)) & (group <= groups.experts):
        first += tl.sum(counts, 0)
        group += lanes.shape[0]
        counts = _tiles_down(group + lanes, groups, BLOCK * BLOCKS) * across
    passed = first + tl.cumsum(counts, 0) <= ticket
    first += tl.sum(tl.where(passed, counts, 0), 0)
    group += tl.sum(passed.to(tl.int32), 0)

    start, end = _rows(group, groups)
    m, m_end, n = _place(ticket - first, end - start, across, BLOCK, BLOCKS)
    k_end = tl.where((group >= 0) & (group < groups.experts), inner, 0)  # spare rows sum nothing, which gives zeros
    return Tile(group, start + m, start + m_end, n, tl.cast(0, tl.int32), k_end), (group, first)


@triton.jit
def weight_tile(
    ticket: tl.tensor, groups: tl.tuple, height: tl.tensor, across: tl.tensor, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
) -> tl.tuple:
    """A tile of `x[rows].T @ dy[rows]`, whose result is `height` rows by `across` tiles for every expert."""
    each = tl.cdiv(height, BLOCK * BLOCKS) * across
    expert = ticket // each
    m, m_end, n = _place(ticket % each, tl.where(expert < groups.experts, height, 0), across, BLOCK, BLOCKS)
    k, k_end = _rows(expert, groups)
    return Tile(expert, m, m_end, n, k, k_end)


@triton.jit
def _place(
    index: tl.tensor, height: tl.tensor, across: tl.tensor, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
) -> tl.tuple:
    """The rows and the column of tile number `index` in a result of `height` rows.

    A tile has BLOCKS blocks of BLOCK rows. Where those do not divide evenly, the last tiles each give up one block,
    since a tile with a single block would load as many weights as a full one.
    """
    down = tl.maximum(tl.cdiv(height, BLOCK * BLOCKS), 1)
    band = tl.cdiv(down, tl.cdiv(down, BAND))
    top = tl.minimum(index // (band * across) * band, down - 1)
    index -= top * across
    band = tl.minimum(band, down - top)
    i = top + index % band
    whole = tl.maximum(tl.cdiv(height, BLOCK) - down * (BLOCKS - 1), 0)
    m = (i * (BLOCKS - 1) + tl.minimum(i, whole)) * BLOCK
    m_end = m + tl.where(i < whole, BLOCKS, BLOCKS - 1) * BLOCK
    return m, tl.minimum(m_end, height), index // band


@triton.jit
def _tiles_down(group: tl.tensor, groups: tl.tuple, HEIGHT: tl.constexpr) -> tl.tensor:
    start, end = _rows(group, groups)
    return tl.cdiv(end - start, HEIGHT)


@triton.jit
def _rows(group: tl.tensor, groups: tl.tuple) -> tl.tuple:
    """Where a group's rows start and end. They lie inside the matrix whatever `offsets` holds."""
    start, end = _boundary(group, groups), _boundary(group + 1, groups)
    return start, tl.where(group < groups.experts + groups.spare, tl.maximum(start, end), start)


@triton.jit
def _boundary(i: tl.tensor, groups: tl.tuple) -> tl.tensor:
    offset = tl.load(groups.offsets + i, (i >= 0) & (i <= groups.experts), other=0)
    return tl.where(i > groups.experts, groups.rows, tl.minimum(tl.maximum(offset, 0), groups.rows).to(tl.int32))
