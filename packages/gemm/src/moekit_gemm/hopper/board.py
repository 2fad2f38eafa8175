"""The scheduler warp, and the board on which it posts the program's tiles for the other roles to read in turn.

It draws a tile only when the loader is about to need one. Tiles that share operands are numbered together, so they
then start together, and all but one of them read those operands from L2.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..schedule import Tile, row_tile, weight_tile
from .barriers import allocate_barriers, barrier_of, wait_turn
from .blocks import BLOCK
from .product import tile_width
from .ring import A_BLOCKS

# The ring keeps every role within four tiles of the loader, so nobody need report that a tile has been read.
_PLACES = gl.constexpr(8)


class Board(NamedTuple):
    tiles: gl.shared_memory_descriptor
    posted: gl.shared_memory_descriptor
    wanted: gl.shared_memory_descriptor


@gluon.jit
def allocate_board() -> gl.tuple:
    tiles = gl.allocate_shared_memory(gl.int32, [_PLACES, 8], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Board(tiles, allocate_barriers(_PLACES, 1), allocate_barriers(1, 1))


@gluon.jit
def schedule_tiles(p: gl.tuple, board: gl.tuple, groups: gl.tuple, tickets: gl.tensor) -> None:
    """Each program starts on the tile of its own number. Later ones come from the counter `tickets`, or in turn."""
    turn, ticket = 0, gl.program_id(0)
    tile, cursor = _find(p, groups, ticket, (-groups.spare, gl.to_tensor(0)))
    _post(board, turn, tile)
    while tile.m < tile.m_end:
        wait_turn(board.wanted, turn)
        if tickets is not None:
            ticket = gl.atomic_add(tickets, 1, sem="relaxed")
        ticket += gl.num_programs(0)
        tile, cursor = _find(p, groups, ticket, cursor)
        turn += 1
        _post(board, turn, tile)


@gluon.jit
def _find(p: gl.tuple, groups: gl.tuple, ticket: gl.tensor, cursor: gl.tuple) -> gl.tuple:
    across = gl.cdiv(p.out_width, tile_width(p))
    if p.OVER_ROWS:
        return weight_tile(ticket, groups, p.a_width, across, BLOCK, A_BLOCKS), cursor
    else:
        lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
        return row_tile(ticket, cursor, lanes, groups, p.a_width, across, BLOCK, A_BLOCKS)


@gluon.jit
def ask_for_tile(board: gl.tuple) -> None:
    mbarrier.arrive(board.wanted.index(0))


@gluon.jit
def _post(board: gl.tuple, turn: gl.tensor, tile: gl.tuple) -> None:
    record = _fields()
    for i in gl.static_range(len(tile)):
        record = gl.where(_fields() == i, tile[i], record)
    board.tiles.index(turn & (_PLACES - 1)).store(record)
    mbarrier.arrive(barrier_of(board.posted, turn))


@gluon.jit
def posted_tile(board: gl.tuple, turn: gl.tensor) -> gl.tuple:
    """The program's `turn`th tile. After its last comes one with no rows."""
    wait_turn(board.posted, turn)
    record = board.tiles.index(turn & (_PLACES - 1)).load(_fields().type.layout)
    return Tile(
        _field(record, 0), _field(record, 1), _field(record, 2), _field(record, 3), _field(record, 4), _field(record, 5)
    )


@gluon.jit
def _fields() -> gl.tensor:
    """0 to 7, whole in every thread."""
    return gl.arange(0, 8, gl.BlockedLayout([8], [32], [gl.num_warps()], [0]))


@gluon.jit
def _field(record: gl.tensor, i: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(_fields() == i, record, 0), 0)
