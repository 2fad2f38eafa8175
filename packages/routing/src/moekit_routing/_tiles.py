"""How work is cut into programs: pure functions of the shape, with few distinct results, since each is compiled."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from ._router import Router
from ._runtime import cdiv, next_power_of_2

MAX_TILE_SLOTS = 1024


class SortTile(NamedTuple):
    """The run of slots that one program counts and sorts."""

    slots: int
    warps: int
    summed: int  # up to this many tiles, each adds up the others' counts itself, which saves the scan's launch


@dataclass(frozen=True)
class TokenTile:
    """The logits [tokens, strips * width] that one program holds."""

    strips: int
    tokens: int
    width: int
    warps: int


def bins(E: int) -> int:
    return max(next_power_of_2(E), 32)


def sort_tile_of(slots: int, E: int) -> SortTile:
    return SortTile(slots, warps=4 if slots <= 512 and E <= 256 else 8, summed=min(16384 // bins(E), 128))


@functools.lru_cache
def sort_tile(N: int, E: int) -> SortTile:
    """Short tiles sort sooner; long ones leave fewer counts to add up."""
    short = sort_tile_of(64 if N <= 64 else 256, E)
    return short if N <= short.slots * short.summed else sort_tile_of(512, E)


def scan_tile(tiles: int) -> tuple[int, int, int]:
    """The height and width of the part of the table that a program scans at once, and its warps."""
    return (256 if tiles <= 256 else 512), 4, 8


def _most_tokens(router: Router, itemsize: int, biased: bool, warps: int) -> int:
    """As many as keep a thread's keys within 64 registers, and its slots within 4."""
    wide_keys = itemsize == 4 or biased or router.groups > 1
    threads = 32 * warps
    return max(min(threads * (32 if wide_keys else 64) // router.columns, 4 * threads // next_power_of_2(router.k)), 1)


def token_tile_of(tokens: int, warps: int, router: Router, itemsize: int) -> TokenTile:
    """A strip is what the threads that share a token read with one vector load each."""
    size = router.E // router.groups
    vector = min(16 // itemsize, size & -size)
    width = min(max(32 * warps // tokens, 1) * vector, router.columns)
    return TokenTile(router.columns // width, tokens, width, warps)


@functools.lru_cache
def token_tile(T: int, router: Router, itemsize: int, biased: bool) -> TokenTile:
    """A warp per token answers soonest, until the card is full. Then fewer threads per token shuffle less."""
    tokens = min(4 if T <= 2048 else 32, _most_tokens(router, itemsize, biased, warps=4))
    return token_tile_of(tokens, 4, router, itemsize)


@functools.lru_cache
def route_tiles(T: int, router: Router, itemsize: int, biased: bool) -> tuple[TokenTile, SortTile | None]:
    """Tiles with which top-k starts the sort on its own slots, or no sort tile if the two should run apart."""
    E, k = router.E, router.k
    most, summed = _most_tokens(router, itemsize, biased, warps=8), sort_tile_of(k, E).summed
    lone = [n for n in (4, 16, 64) if T <= min(n, most, 8192 // router.columns)]  # one launch
    unscanned = [n for n in (16, 64) if cdiv(T, n) <= summed]  # two
    warps = 8 if lone or unscanned else 4
    tokens = min(_most_tokens(router, itemsize, biased, warps), *(lone or unscanned or [64]))
    sparse_table = cdiv(T, tokens) > summed and 4 * tokens * k < E  # more to scan than to sort
    if T == 0 or sparse_table or tokens * k > MAX_TILE_SLOTS:
        return token_tile(T, router, itemsize, biased), None
    return token_tile_of(tokens, 4 if tokens == 4 and E <= 1024 else warps, router, itemsize), sort_tile_of(
        tokens * k, E
    )
