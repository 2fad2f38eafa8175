"""The loader warp: it draws tiles, fills the ring with their operands, and lends it out for their results."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..gates import count_parts
from ..schedule import row_tile, weight_tile
from .blocks import BLOCK, BLOCK_BYTES, load_block, rows_at
from .board import post_tile
from .gatherer import THREADS, count_fillers
from .product import all_steps, corner, has_third_row, in_b, in_h, loans, steps, tile_width
from .ring import A_BLOCKS, B_BLOCKS, CONSUMERS, Stages, a_block, b_block, lent_blocks, wait_empty


@gluon.jit
def load_tiles(p: gl.tuple, ring: gl.tuple, board: gl.tuple, groups: gl.tuple, tickets: gl.tensor) -> None:
    """Each program starts on the tile of its own number. Later ones come from the counter `tickets`, or in turn.

    A ticket is drawn no sooner than it is needed. Tiles that share operands are numbered together, so they then start
    together, and all but one of them read those operands from L2.
    """
    ticket, cursor = gl.program_id(0), (-groups.spare, gl.to_tensor(0))
    turn, stage, loan, owed = 0, 0, 0, 0  # `owed` counts the blank loans that the tile before still waits for
    more = True
    while more:
        tile, cursor = _find(p, groups, ticket, cursor)
        more = tile.m < tile.m_end
        second = stage + owed + 1
        end = second + all_steps(p, tile) - 1
        post_tile(board, turn, tile, Stages(stage, second, end + 1 if p.weights is None else end, loan))
        if more:
            _load_stage(p, ring, stage, tile, tile.k, p.a, p.b)
        for blank in range(stage + 1, second):
            mbarrier.arrive(wait_empty(ring, blank), count=count_fillers(p.x))
        if more:
            for step in range(1, steps(tile)):
                _load_stage(p, ring, second + step - 1, tile, tile.k + step * BLOCK, p.a, p.b)
            if p.more_a is not None:
                for step in range(all_steps(p, tile) - steps(tile)):
                    later = second + steps(tile) - 1 + step
                    _excuse_gatherers(p, _load_stage(p, ring, later, tile, step * BLOCK, p.more_a, p.more_b))
            if p.weights is None:
                stage, owed = end, loans(p, tile)
            else:
                stage = _lend_with_h(p, ring, end, tile)
            if tickets is not None:
                ticket = gl.atomic_add(tickets, 1, sem="relaxed")
        turn, loan, ticket = turn + 1, loan + loans(p, tile), ticket + gl.num_programs(0)


@gluon.jit
def _find(p: gl.tuple, groups: gl.tuple, ticket: gl.tensor, cursor: gl.tuple) -> gl.tuple:
    across = gl.cdiv(p.out_width, tile_width(p))
    if p.OVER_ROWS:
        return weight_tile(ticket, groups, p.a_width, across, BLOCK, A_BLOCKS), cursor
    else:
        lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
        return row_tile(ticket, cursor, lanes, groups, p.a_width, across, BLOCK, A_BLOCKS)


@gluon.jit
def _load_stage(
    p: gl.tuple, ring: gl.tuple, stage: gl.tensor, tile: gl.tuple, k: gl.tensor, a: gl.tensor, b: gl.tensor
) -> gl.tensor:
    """Returns the barrier on which the stage is reported full."""
    full = wait_empty(ring, stage)
    if a is None:
        mbarrier.expect(full, BLOCK_BYTES * B_BLOCKS)
    elif has_third_row(tile):
        _load_a(p, ring, stage, tile, k, a, full, 3)
    else:
        _load_a(p, ring, stage, tile, k, a, full, 2)
    for j in gl.static_range(B_BLOCKS):
        part, n = in_b(p, tile, j)
        if p.OVER_ROWS:
            at = rows_at(k, tile.k_end, 0, n)
        else:
            at = (tile.expert, part if p.up is None else 0) + ((n, k) if p.TRANSPOSED else (k, n))
        load_block(b if p.up is None or j % 2 == 0 else p.up, at, b_block(ring, stage, j), full)
    return full


@gluon.jit
def _load_a(
    p: gl.tuple,
    ring: gl.tuple,
    stage: gl.tensor,
    tile: gl.tuple,
    k: gl.tensor,
    a: gl.tensor,
    full: gl.tensor,
    COUNT: gl.constexpr,
) -> None:
    mbarrier.expect(full, BLOCK_BYTES * (COUNT + B_BLOCKS))
    for i in gl.static_range(COUNT):
        m = tile.m + i * BLOCK
        if p.OVER_ROWS:
            at = rows_at(k, tile.k_end, 0, m)
        else:
            at = rows_at(m, gl.where(tile.k_end > 0, tile.m_end, 0), 0, k)
        load_block(a, at, a_block(ring, stage, i), full)


@gluon.jit
def _lend_with_h(p: gl.tuple, ring: gl.tuple, stage: gl.tensor, tile: gl.tuple) -> gl.tensor:
    """Make the loans of the gate's gradient, and return the stage after them."""
    PARTS: gl.constexpr = count_parts(p.GATE.activation)
    for i in range(loans(p, tile)):
        full = wait_empty(ring, stage)
        mbarrier.expect(full, BLOCK_BYTES * PARTS * CONSUMERS)
        for consumer in gl.static_range(CONSUMERS):
            m, column = corner(p, tile, consumer, i)
            for j in gl.static_range(PARTS):
                part, n = in_h(p, j, column)
                load_block(p.h, rows_at(m, tile.m_end, part, n), lent_blocks(ring, stage, consumer)[j], full)
        _excuse_gatherers(p, full)
        stage += 1
    return stage


@gluon.jit
def _excuse_gatherers(p: gl.tuple, full: gl.tensor) -> None:
    if p.x is not None:
        mbarrier.arrive(full, count=THREADS)
