"""The ring of shared-memory stages through which operands come in and results go out.

A stage holds three blocks of A and four of B. Stages are numbered from 0 up, in the order of use; the loader fills one
once it is `empty`, and the consumers use it once it is `full`.

The ring takes all of shared memory. So the loader also lends out stages for results, in each of which each consumer has
three blocks to itself. Once such a loan is `written`, the storer empties it.

Results are slow to leave, so their loans come after the next tile's first stage, which puts off the need for their
places by a step. The gate's gradient takes more loans than there are places, so they cannot wait for another tile.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from .barriers import allocate_barriers, barrier_of, wait_turn
from .blocks import BLOCK, SWIZZLED

STAGES = gl.constexpr(4)
CONSUMERS = gl.constexpr(2)
A_BLOCKS = gl.constexpr(3)
B_BLOCKS = gl.constexpr(4)


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor
    b: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    written: gl.shared_memory_descriptor  # numbered by loan, not by stage


class Stages(NamedTuple):
    """A tile's operands take stage `first`, and those from `second` on. Its loans take those from `lent` on."""

    first: gl.tensor
    second: gl.tensor
    lent: gl.tensor
    loan: gl.tensor  # the number of its first loan


@gluon.jit
def allocate_ring(dtype: gl.constexpr, FILLERS: gl.constexpr) -> gl.tuple:
    """A ring whose stages are full after FILLERS arrivals."""
    return Ring(
        gl.allocate_shared_memory(dtype, [STAGES * A_BLOCKS, BLOCK, BLOCK], SWIZZLED),
        gl.allocate_shared_memory(dtype, [STAGES * B_BLOCKS, BLOCK, BLOCK], SWIZZLED),
        allocate_barriers(STAGES, FILLERS),
        allocate_barriers(STAGES, CONSUMERS),
        allocate_barriers(STAGES, CONSUMERS),
    )


@gluon.jit
def place_of(stage: gl.tensor) -> gl.tensor:
    return stage & (STAGES - 1)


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
    wait_turn(ring.empty, stage - STAGES)
    return barrier_of(ring.full, stage)


@gluon.jit
def wait_full(ring: gl.tuple, stage: gl.tensor) -> None:
    wait_turn(ring.full, stage)


@gluon.jit
def release(ring: gl.tuple, stage: gl.tensor, SHARES: gl.constexpr = 1) -> None:
    """Give up this many consumers' shares of the stage."""
    hopper.mbarrier.arrive(barrier_of(ring.empty, stage), count=SHARES)


@gluon.jit
def hand_over(ring: gl.tuple, loan: gl.tensor) -> None:
    """Pass a consumer's share of a loan to the storer, and make what it wrote visible to the copy engine."""
    hopper.fence_async_shared()
    hopper.mbarrier.arrive(barrier_of(ring.written, loan))
