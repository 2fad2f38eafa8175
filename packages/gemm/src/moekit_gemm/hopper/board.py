"""The board on which the loader posts the program's tiles, for the other roles to read in turn."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..schedule import Tile
from .barriers import allocate_barriers, barrier_of, wait_turn
from .ring import Stages

# The ring keeps every role within five tiles of the loader, so nobody need report that a tile has been read.
_PLACES = gl.constexpr(8)
_FIELDS = gl.constexpr(len(Tile._fields + Stages._fields))


class Board(NamedTuple):
    records: gl.shared_memory_descriptor
    posted: gl.shared_memory_descriptor


@gluon.jit
def allocate_board() -> gl.tuple:
    records = gl.allocate_shared_memory(gl.int32, [_PLACES, 16], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Board(records, allocate_barriers(_PLACES, 1))


@gluon.jit
def post_tile(board: gl.tuple, turn: gl.tensor, tile: gl.tuple, stages: gl.tuple) -> None:
    record = _positions()
    for i in gl.static_range(_FIELDS):
        record = gl.where(_positions() == i, (tile + stages)[i], record)
    board.records.index(turn & (_PLACES - 1)).store(record)
    mbarrier.arrive(barrier_of(board.posted, turn))


@gluon.jit
def posted_tile(board: gl.tuple, turn: gl.tensor) -> gl.tuple:
    """The program's `turn`th tile, and its stages. After its last comes one with no rows."""
    wait_turn(board.posted, turn)
    record = board.records.index(turn & (_PLACES - 1)).load(_positions().type.layout)
    f: gl.tuple = ()
    for i in gl.static_range(_FIELDS):
        f += (gl.sum(gl.where(_positions() == i, record, 0), 0),)
    return Tile(f[0], f[1], f[2], f[3], f[4], f[5]), Stages(f[6], f[7], f[8], f[9])


@gluon.jit
def _positions() -> gl.tensor:
    """Those of a record, all of them in every thread."""
    return gl.arange(0, 16, gl.BlockedLayout([16], [32], [gl.num_warps()], [0]))
