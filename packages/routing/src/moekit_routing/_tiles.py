"""How work is cut into programs: pure functions of the shape, with few distinct results, since each is compiled."""

from typing import NamedTuple

from ._runtime import next_power_of_2

MAX_EXPERTS = 4096  # a program holds a counter or a logit for each


class SortTile(NamedTuple):
    """The run of slots that one program counts and sorts."""

    slots: int
    warps: int
    summed: int  # up to this many tiles, each adds up the others' counts itself, which saves the scan's launch


def bins(E: int) -> int:
    return max(next_power_of_2(E), 32)


def sort_tile(N: int, E: int) -> SortTile:
    """Short tiles sort sooner; long ones leave fewer counts to add up."""
    for slots in (64, 256, 1024):
        if N <= slots:
            return sort_tile_of(slots, E)
    short = sort_tile_of(256, E)
    return short if N <= short.slots * short.summed else sort_tile_of(1024, E)


def sort_tile_of(slots: int, E: int) -> SortTile:
    return SortTile(slots, 2 if max(slots, E // 4) <= 64 else 8, min(16384 // bins(E), 128))
