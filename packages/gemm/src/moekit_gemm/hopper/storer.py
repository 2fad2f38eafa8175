"""The storer warp: it sends results out of the ring. Stores are slow to leave, and only this warp waits for them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..gates import count_parts
from .barriers import wait_turn
from .blocks import rows_at, store_block
from .board import posted_tile
from .product import corner, in_h, loans
from .ring import CONSUMERS, lent_blocks, release


@gluon.jit
def store_tiles(p: gl.tuple, ring: gl.tuple, board: gl.tuple) -> None:
    turn = 0
    tile, stages = posted_tile(board, turn)
    while tile.m < tile.m_end:
        for i in range(loans(p, tile)):
            wait_turn(ring.written, stages.loan + i)
            for consumer in gl.static_range(CONSUMERS):
                _store_share(p, tile, consumer, i, lent_blocks(ring, stages.lent + i, consumer))
            tma.store_wait(0)
            release(ring, stages.lent + i, CONSUMERS)
        turn += 1
        tile, stages = posted_tile(board, turn)


@gluon.jit
def _store_share(p: gl.tuple, tile: gl.tuple, consumer: gl.constexpr, i: gl.tensor, lent: gl.tuple) -> None:
    """A tile's `i`th loan holds three blocks of the result; or with `h`, one, after those of `h`."""
    if p.h is None:
        for j in gl.static_range(3):
            _store(p, p.out, tile, consumer, 3 * i + j, None, lent[j])
    else:
        for j in gl.static_range(count_parts(p.GATE.activation)):
            _store(p, p.h if p.weights is None else p.dh, tile, consumer, i, j, lent[j])
        _store(p, p.out, tile, consumer, i, None, lent[2])


@gluon.jit
def _store(
    p: gl.tuple,
    matrix: gl.tensor,
    tile: gl.tuple,
    consumer: gl.constexpr,
    i: gl.tensor,
    j: gl.constexpr,
    block: gl.tensor,
) -> None:
    """Start storing a consumer's `i`th block, or the `j`th of `h` behind it, if the product and the tile have it."""
    if matrix is not None:
        m, n = corner(p, tile, consumer, i)
        if m < tile.m_end and n < p.out_width:
            if p.OVER_ROWS:
                store_block(matrix, (tile.expert, 0, n, m) if p.TRANSPOSED else (tile.expert, 0, m, n), block)
            else:
                part, column = (0, n) if j is None else in_h(p, j, n)
                store_block(matrix, rows_at(m, tile.m_end, part, column), block)
