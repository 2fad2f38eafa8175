"""The stable counting sort behind every plan.

Slots are cut into tiles. One launch counts each tile's experts into a row of a table. The next sorts each tile on
chip, and moves each expert's run to where the table says that the tiles before it stop. A tall table is scanned by a
launch in between; a lone tile needs no table.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._launch import launch, wait_for_inputs
from ._on_chip import bitonic_sort, log2, padded
from ._replay import empty
from ._runtime import cdiv
from ._tiles import SortTile, bins, scan_tile, sort_tile


class Plan(NamedTuple):
    """N slots, sorted stably by expert into rows. Every tensor is int32, and -1 means none."""

    counts: Tensor  # [E] rows of each expert
    offsets: Tensor  # [E + 1] first row of each expert, and then the number of rows in use
    slot_of_row: Tensor  # [N] -1 from row offsets[E] on
    row_of_slot: Tensor  # shaped like the ids


@triton.jit
def load_tile(
    ids: tl.tensor, N: tl.tensor, shift: tl.tensor, tile: tl.tensor, E: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The expert of each slot in a tile, or E for none. With a `shift`, it is that base-E digit of the id."""
    place = tl.arange(0, padded(TILE))
    present = place < tl.minimum(N - tile * TILE, TILE)
    expert = tl.load(ids + tile * TILE + place, mask=present)
    if shift is not None:
        sign: tl.constexpr = -(1 << (ids.dtype.element_ty.primitive_bitwidth - 1))
        expert = ((expert ^ sign) >> shift) & (E - 1)  # negative ids come first
    return tl.where(present & (expert >= 0) & (expert < E), expert.to(tl.int32), E)


@triton.jit
def _sort_tile(expert: tl.tensor) -> tl.tuple:
    """A tile's experts in stable order, and the place in the tile from which each came."""
    SIZE: tl.constexpr = expert.shape[0]
    keys = bitonic_sort(expert * SIZE + tl.arange(0, SIZE))
    return keys >> log2(SIZE), keys & (SIZE - 1)


@triton.jit
def _store_counts(plan: tl.tuple, counts: tl.tensor, E: tl.constexpr) -> None:
    e = tl.arange(0, counts.shape[0])
    tl.store(plan.counts + e, counts, mask=e < E)
    tl.store(plan.offsets + e, tl.cumsum(counts, 0) - counts, mask=e < E)
    tl.store(plan.offsets + E, tl.sum(counts))


@triton.jit
def _store_rows(
    plan: tl.tuple,
    by_slot: tl.tensor,
    by_row: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    routed: tl.tensor,
    present: tl.tensor,
) -> None:
    tl.store(plan.row_of_slot + slot, tl.where(routed, row, -1), mask=present)
    tl.store(plan.slot_of_row + row, tl.where(routed, slot, -1), mask=present)
    if by_row is not None:
        tl.store(by_row + row, tl.load(by_slot + slot, mask=routed, other=0), mask=present)


@triton.jit
def count_tile(expert: tl.tensor, table: tl.tensor, E: tl.constexpr, BINS: tl.constexpr) -> None:
    """Fill this program's row of the table."""
    e = tl.arange(0, BINS)
    tl.store(table + tl.program_id(0).to(tl.int64) * E + e, tl.histogram(expert, BINS, mask=expert < E), mask=e < E)


@triton.jit
def plan_lone_tile(
    expert: tl.tensor,
    N: tl.tensor,
    plan: tl.tuple,
    by_slot: tl.tensor,
    by_row: tl.tensor,
    E: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """With one tile, a slot's place after sorting is its row."""
    counts = tl.histogram(expert, BINS, mask=expert < E)
    expert, slot = _sort_tile(expert)
    _store_rows(plan, by_slot, by_row, slot, tl.arange(0, expert.shape[0]), expert < E, slot < N)
    _store_counts(plan, counts, E)


@triton.jit(do_not_specialize=["N", "shift"])
def _lone_tile_kernel(
    ids: tl.tensor,
    N: tl.tensor,
    shift: tl.tensor,
    plan: tl.tuple,
    by_slot: tl.tensor,
    by_row: tl.tensor,
    E: tl.constexpr,
    BINS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    wait_for_inputs()
    plan_lone_tile(load_tile(ids, N, shift, 0, E, TILE), N, plan, by_slot, by_row, E, BINS)


@triton.jit(do_not_specialize=["N", "shift"])
def _count_kernel(
    ids: tl.tensor,
    N: tl.tensor,
    shift: tl.tensor,
    table: tl.tensor,
    E: tl.constexpr,
    BINS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`ids` may be several sequences of N, each with tiles of its own."""
    wait_for_inputs()
    tiles = (N - 1) // TILE + 1
    sequence, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    count_tile(load_tile(ids + sequence.to(tl.int64) * N, N, shift, tile, E, TILE), table, E, BINS)


@triton.jit(do_not_specialize=["tiles"])
def _scan_kernel(
    table: tl.tensor, tiles: tl.tensor, E: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Replace WIDTH columns of the table with their running totals."""
    wait_for_inputs()
    e = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    carried = tl.zeros([1, WIDTH], tl.int32)
    for first in range(0, tiles, HEIGHT):
        tile = first + tl.arange(0, HEIGHT)[:, None]
        cells, inside = table + tile.to(tl.int64) * E + e, (tile < tiles) & (e < E)
        counts = tl.load(cells, mask=inside, other=0)
        tl.store(cells, carried + tl.cumsum(counts, 0), mask=inside)
        carried += tl.sum(counts, 0, keep_dims=True)


@triton.jit
def _tally(table: tl.tensor, E: tl.constexpr, BINS: tl.constexpr, SUMMED: tl.constexpr) -> tl.tuple:
    """Each expert's slots before this program's tile, in it, and in all. SUMMED is 0 for a scanned table."""
    tile, tiles, e = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64), tl.arange(0, BINS)
    own = tl.load(table + tile * E + e, mask=e < E, other=0)
    if SUMMED:
        other = tl.arange(0, SUMMED)[:, None]
        counts = tl.load(table + other * E + e[None, :], mask=(other < tl.num_programs(0)) & (e[None, :] < E), other=0)
        before, total = tl.sum(tl.where(other < tl.program_id(0), counts, 0), 0), tl.sum(counts, 0)
    else:
        before = tl.load(table + (tile - 1) * E + e, mask=e < tl.where(tile > 0, E, 0), other=0)
        total = tl.load(table + (tiles - 1) * E + e, mask=e < E, other=0)
        own -= before
    return before, own, total


@triton.jit(do_not_specialize=["N", "shift"])
def _place_kernel(
    ids: tl.tensor,
    N: tl.tensor,
    shift: tl.tensor,
    table: tl.tensor,
    plan: tl.tuple,
    by_slot: tl.tensor,
    by_row: tl.tensor,
    E: tl.constexpr,
    BINS: tl.constexpr,
    TILE: tl.constexpr,
    SUMMED: tl.constexpr,
) -> None:
    wait_for_inputs()
    tile = tl.program_id(0)
    expert = load_tile(ids, N, shift, tile, E, TILE)
    before, own, total = _tally(table, E, BINS, SUMMED)
    expert, origin = _sort_tile(expert)

    # A slot's row is its place in the sorted tile, plus the slots of other tiles that precede it: all that have a
    # lower expert, and those of earlier tiles that have the same. Slots with no expert follow the same rule, as
    # expert E, so that they fill the unused rows.
    others = total - own
    preceding = tl.gather(tl.cumsum(others, 0) - others + before, tl.minimum(expert, E - 1), 0)
    preceding = tl.where(expert < E, preceding, tile * TILE + tl.sum(others - before))
    row = tl.arange(0, padded(TILE)) + preceding
    _store_rows(
        plan, by_slot, by_row, tile * TILE + origin, row, expert < E, origin < tl.minimum(N - tile * TILE, TILE)
    )
    if tile == 0:
        _store_counts(plan, total, E)


def plan_shapes(ids: Tensor, E: int) -> tuple[tuple[int, ...], ...]:
    return (E,), (E + 1,), (ids.numel(),), ids.shape


def empty_plan(ids: Tensor, E: int) -> Plan:
    return Plan(*(empty(ids, *shape, dtype=torch.int32) for shape in plan_shapes(ids, E)))


def count(ids: Tensor, N: int, E: int, tile: SortTile, shift: int | None = None, sequences: int = 1) -> Tensor:
    """The table [sequences * tiles, E] of contiguous `ids`."""
    tiles = sequences * cdiv(N, tile.slots)
    table = empty(ids, tiles, E, dtype=torch.int32)
    args = (ids, N, shift, table)
    launch(_count_kernel, tiles, ids.device, *args, E=E, BINS=bins(E), TILE=tile.slots, num_warps=tile.warps)
    return table


def place(
    ids: Tensor,
    table: Tensor,
    tile: SortTile,
    by_slot: Tensor | None = None,
    by_row: Tensor | None = None,
    shift: int | None = None,
) -> Plan:
    """The plan of contiguous `ids`, from their table, which is spent."""
    (tiles, E), device = table.shape, ids.device
    summed = tile.summed if tiles <= tile.summed else 0
    if not summed:
        height, width, warps = scan_tile(tiles)
        launch(_scan_kernel, cdiv(E, width), device, table, tiles, E=E, HEIGHT=height, WIDTH=width, num_warps=warps)
    plan = empty_plan(ids, E)
    args = (ids, ids.numel(), shift, table, plan, by_slot, by_row)
    launch(_place_kernel, tiles, device, *args, E=E, BINS=bins(E), TILE=tile.slots, SUMMED=summed, num_warps=tile.warps)
    return plan


def counting_sort(
    ids: Tensor, E: int, by_slot: Tensor | None = None, by_row: Tensor | None = None, shift: int | None = None
) -> Plan:
    """The plan of contiguous `ids`, or with a `shift`, of their bits from that one up, modulo E, a power of two.

    If there is a `by_row` [N], it receives the values of `by_slot` in row order, and zeros in unused rows.
    """
    N = ids.numel()
    tile = sort_tile(N, E)
    if N > tile.slots:
        return place(ids, count(ids, N, E, tile, shift), tile, by_slot, by_row, shift)
    plan = empty_plan(ids, E)
    args = (ids, N, shift, plan, by_slot, by_row)
    launch(_lone_tile_kernel, 1, ids.device, *args, E=E, BINS=bins(E), TILE=tile.slots, num_warps=tile.warps)
    return plan
