"""The ring of shared-memory stages through which the loader feeds the consumers.

A stage holds three blocks of A and four of B. Stages are numbered from 0 up, in the order of use; the loader fills one
once it is `empty`, and the consumers use it once it is `full`.

The ring takes all of shared memory, so results leave through it too: after a tile's operands the loader lends out
stages, in each of which each consumer has three blocks to itself.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..schedule import Tile
from .blocks import BLOCK, SWIZZLED
from .dialect import barrier

STAGES = gl.constexpr(4)
CONSUMERS = gl.constexpr(2)
A_BLOCKS = gl.constexpr(3)
B_BLOCKS = gl.constexpr(4)
_WHOLE = gl.constexpr(gl.BlockedLayout([8], [32], [4], [0]))  # every thread holds all 8 values


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor
    b: gl.shared_memory_descriptor
    tiles: gl.shared_memory_descriptor  # the tile that starts at each stage
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def allocate(dtype: gl.constexpr, FILLERS: gl.constexpr) -> gl.tuple:
    """A ring whose stages are full after FILLERS arrivals."""
    ring = Ring(
        gl.allocate_shared_memory(dtype, [STAGES * A_BLOCKS, BLOCK, BLOCK], SWIZZLED),
        gl.allocate_shared_memory(dtype, [STAGES * B_BLOCKS, BLOCK, BLOCK], SWIZZLED),
        gl.allocate_shared_memory(gl.int32, [STAGES, 8], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for place in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(place), count=FILLERS)
        mbarrier.init(ring.empty.index(place), count=CONSUMERS)
    return ring


@gluon.jit
def place_of(stage: gl.tensor) -> gl.tensor:
    return stage & (STAGES - 1)


@gluon.jit
def _lap(stage: gl.tensor) -> gl.tensor:
    return (stage & STAGES != 0).to(gl.int32)


@gluon.jit
def a_block(ring: gl.tuple, stage: gl.tensor, i: gl.constexpr) -> gl.tensor:
    return ring.a.index(place_of(stage) * A_BLOCKS + i)


@gluon.jit
def b_block(ring: gl.tuple, stage: gl.tensor, j: gl.constexpr) -> gl.tensor:
    return ring.b.index(place_of(stage) * B_BLOCKS + j)


@gluon.jit
def lent_blocks(ring: gl.tuple, stage: gl.tensor, consumer: gl.constexpr) -> gl.tuple:
    return b_block(ring, stage, 2 * consumer), b_block(ring, stage, 2 * consumer + 1), a_block(ring, stage, consumer)


@gluon.jit
def wait_empty(ring: gl.tuple, stage: gl.tensor) -> gl.tensor:
    """Returns the barrier on which to report the stage full."""
    mbarrier.wait(ring.empty.index(place_of(stage)), _lap(stage) ^ 1)
    return ring.full.index(place_of(stage))


@gluon.jit
def wait_full(ring: gl.tuple, stage: gl.tensor) -> None:
    mbarrier.wait(ring.full.index(place_of(stage)), _lap(stage))


@gluon.jit
def release(ring: gl.tuple, stage: gl.tensor) -> None:
    mbarrier.arrive(ring.empty.index(place_of(stage)))


@gluon.jit
def release_lent(
    ring: gl.tuple, held: gl.tensor, stage: gl.tensor, KEEP: gl.constexpr, STORES: gl.constexpr
) -> gl.tensor:
    """Of the lent stages from `held` up to `stage`, release all but the last KEEP, once their stores have left.

    Each has issued at least STORES stores, if any. Returns the first stage still held.
    """
    while held < stage - KEEP:
        tma.store_wait(STORES * KEEP)
        release(ring, held)
        held += 1
    return held


@gluon.jit
def announce(ring: gl.tuple, stage: gl.tensor, tile: gl.tuple) -> None:
    """Tell the consumers which tile starts at `stage`. They learn it when the stage is full."""
    wait_empty(ring, stage)
    field = gl.arange(0, 8, _WHOLE)
    record = field
    for i in gl.static_range(len(tile)):
        record = gl.where(field == i, tile[i], record)
    ring.tiles.index(place_of(stage)).store(record)
    barrier()


@gluon.jit
def announced(ring: gl.tuple, stage: gl.tensor) -> gl.tuple:
    wait_full(ring, stage)
    record = ring.tiles.index(place_of(stage)).load(_WHOLE)
    return Tile(
        _field(record, 0), _field(record, 1), _field(record, 2), _field(record, 3), _field(record, 4), _field(record, 5)
    )


@gluon.jit
def _field(record: gl.tensor, i: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, 8, _WHOLE) == i, record, 0), 0)
