"""The two loader warps: they fill the ring with each tile's operands, and then lend it out for the results."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ..gather import slots_of, tokens_of
from .blocks import BLOCK, BLOCK_BYTES, load_block, rows_at
from .board import ask_for_tile, posted_tile
from .dialect import async_load
from .product import corner, has_third_row, loans, steps, tile_width
from .ring import A_BLOCKS, B_BLOCKS, CONSUMERS, a_block, b_block, lent_blocks, wait_empty

THREADS = gl.constexpr(64)
_GATHER = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [2, 1], [1, 0]))  # 16 bytes a thread


@gluon.jit
def load_tiles(p: gl.tuple, ring: gl.tuple, board: gl.tuple) -> None:
    turn, stage = 0, 0
    tile = posted_tile(board, turn)
    while tile.m < tile.m_end:
        _load_operands(p, ring, board, stage, tile)
        stage += steps(tile)
        for i in range(loans(p, tile)):
            _lend(p, ring, stage, tile, i)
            stage += 1
        turn += 1
        tile = posted_tile(board, turn)


@gluon.jit
def _load_operands(p: gl.tuple, ring: gl.tuple, board: gl.tuple, first: gl.tensor, tile: gl.tuple) -> None:
    if p.x is not None:
        tokens = _tokens(p, tile, tile.k)
    for step in range(steps(tile)):
        stage, k = first + step, tile.k + step * BLOCK
        if step == steps(tile) - 1:
            ask_for_tile(board)
        full = wait_empty(ring, stage)
        if p.x is not None:
            mbarrier.expect(full, BLOCK_BYTES * B_BLOCKS)
        elif has_third_row(tile):
            mbarrier.expect(full, BLOCK_BYTES * (B_BLOCKS + 3))
        else:
            mbarrier.expect(full, BLOCK_BYTES * (B_BLOCKS + 2))
        for j in gl.static_range(B_BLOCKS):
            load_block(p.b, _b_at(p, tile, k, j), b_block(ring, stage, j), full)
        for i in gl.static_range(A_BLOCKS):
            if i < 2 or has_third_row(tile):
                row, row_end, column, column_end = _a_extent(p, tile, k, i)
                block = a_block(ring, stage, i)
                if p.x is None:
                    load_block(p.a, rows_at(row, gl.where(column < column_end, row_end, 0), 0, column), block, full)
                else:
                    _gather_block(p, tokens[i], column, column_end, block)
        if p.x is not None:
            async_copy.mbarrier_arrive(full, increment_count=False)
            if p.OVER_ROWS:
                tokens = _tokens(p, tile, k + BLOCK)


@gluon.jit
def _a_extent(p: gl.tuple, tile: gl.tuple, k: gl.tensor, i: gl.constexpr) -> gl.tuple:
    """Where the `i`th block starts in the rows of A and where the tile ends; then the same for the columns."""
    m = tile.m + i * BLOCK
    return (k, tile.k_end, m, tile.m_end) if p.OVER_ROWS else (m, tile.m_end, k, tile.k_end)


@gluon.jit
def _b_at(p: gl.tuple, tile: gl.tuple, k: gl.tensor, j: gl.constexpr) -> gl.tuple:
    PARTS: gl.constexpr = 2 if p.GATED else 1
    n = tile.n * tile_width(p) + j // PARTS * BLOCK
    if p.OVER_ROWS:
        return rows_at(k, tile.k_end, 0, n)
    elif p.TRANSPOSED:
        return tile.expert, j % PARTS, n, k
    else:
        return tile.expert, j % PARTS, k, n


@gluon.jit
def _tokens(p: gl.tuple, tile: gl.tuple, k: gl.tensor) -> gl.tuple:
    """For each block of A, the rows of x to gather."""
    tokens: gl.tuple = ()
    for i in gl.static_range(A_BLOCKS):
        row, row_end, _, _ = _a_extent(p, tile, k, i)
        rows = row + gl.arange(0, BLOCK, gl.SliceLayout(1, _GATHER))
        tokens += (tokens_of(slots_of(rows, row_end, p.slots, p.slot_count), p.TOP_K),)
    return tokens


@gluon.jit
def _gather_block(p: gl.tuple, tokens: gl.tensor, column: gl.tensor, column_end: gl.tensor, block: gl.tensor) -> None:
    """Hopper's copy engine cannot gather, so each thread copies its share."""
    lanes = gl.arange(0, BLOCK, gl.SliceLayout(0, _GATHER))[None, :]
    chunks = (column >> 3) + lanes // 8
    # Counting 16-byte chunks keeps offsets to 32 bits. Twelve 64-bit pointers would not fit in the loader's registers.
    offsets = (tokens[:, None] * (p.x_stride >> 3) + chunks).to(gl.uint32).to(gl.int64) * 8 + lanes % 8
    async_load(block, p.x + offsets, (tokens[:, None] >= 0) & (chunks < column_end >> 3), cache_modifier=".cg")


@gluon.jit
def _lend(p: gl.tuple, ring: gl.tuple, stage: gl.tensor, tile: gl.tuple, i: gl.tensor) -> None:
    """Make a tile's `i`th loan. For the gate's gradient, it comes filled with `h`."""
    full = wait_empty(ring, stage)
    if p.weights is None:
        mbarrier.arrive(full, count=1 if p.x is None else 1 + THREADS)
    else:
        mbarrier.expect(full, BLOCK_BYTES * 2 * CONSUMERS)
        for consumer in gl.static_range(CONSUMERS):
            m, n = corner(p, tile, consumer, i)
            for part in gl.static_range(2):
                load_block(p.h, rows_at(m, tile.m_end, part, n), lent_blocks(ring, stage, consumer)[part], full)
        async_copy.mbarrier_arrive(full, increment_count=False)
