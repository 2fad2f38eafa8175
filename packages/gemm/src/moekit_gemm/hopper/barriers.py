"""Barriers that serve an endless series of turns, numbered from 0 up, by going round a few places."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


@gluon.jit
def allocate_barriers(PLACES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tensor:
    """PLACES is a power of two, and a turn is over after ARRIVALS arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [PLACES, 1], mbarrier.MBarrierLayout())
    for place in gl.static_range(PLACES):
        mbarrier.init(barriers.index(place), count=ARRIVALS)
    return barriers


@gluon.jit
def barrier_of(barriers: gl.tensor, turn: gl.tensor) -> gl.tensor:
    return barriers.index(turn & (barriers.shape[0] - 1))


@gluon.jit
def wait_turn(barriers: gl.tensor, turn: gl.tensor) -> None:
    """Wait until `turn` is over. Those of the lap before turn 0 are over from the start."""
    mbarrier.wait(barrier_of(barriers, turn), (turn & barriers.shape[0] != 0).to(gl.int32))
