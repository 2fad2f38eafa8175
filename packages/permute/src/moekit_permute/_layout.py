"""Turns MegaBlocks' description of a layout into the row of each slot, which is what drives the kernels.

Position p is the p-th slot in expert order: `indices[p]` is its slot, and expert e's positions end at `bins[e]`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from ._checks import INDICES, check, check_int
from ._launch import launch, start_next_kernel, wait_for_inputs
from ._replay import empty, replayed
from ._row_reference import owners_reference
from ._rows import check_slots
from ._runtime import cdiv, has_kernels
from ._trace import traceable

# One place for each thread, so that the kernel's loads and stores agree on a layout.
_BLOCK = 256


class Layout(NamedTuple):
    """Expert e's rows end at `padded_bins[e]`, or it has `capacity` of them. With neither, position p is row p."""

    indices: Tensor
    bins: Tensor
    top_k: int
    padded_bins: Tensor | None = None
    capacity: int | None = None

    @property
    def has_padding(self) -> bool:
        return self.padded_bins is not None or self.capacity is not None


def plain_layout(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int) -> Layout:
    """`bin_ids` is only checked: `bins` says the same in fewer bytes."""
    top_k = _check_lists(x, indices, bins, top_k)
    check("bin_ids", bin_ids, indices.shape, INDICES, x.device)
    return Layout(indices, bins, top_k)


def padded_layout(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, padded_bins: Tensor, top_k: int) -> Layout:
    top_k = plain_layout(x, indices, bin_ids, bins, top_k).top_k
    check("padded_bins", padded_bins, bins.shape, INDICES, x.device)
    return Layout(indices, bins, top_k, padded_bins)


def binned_layout(x: Tensor, indices: Tensor, bins: Tensor, bin_size: int, top_k: int) -> Layout:
    top_k = _check_lists(x, indices, bins, top_k)
    return Layout(indices, bins, top_k, capacity=check_int("bin_size", bin_size, 0, 2**63 - 1))


def _check_lists(x: Tensor, indices: Tensor, bins: Tensor, top_k: int) -> int:
    """Returns `top_k`."""
    top_k = check_int("top_k", top_k, 1)
    check("indices", indices, ("T * top_k",), INDICES, x.device)
    if indices.shape[0] % top_k:
        raise ValueError(f"indices must hold a multiple of top_k={top_k} slots, got {len(indices)}")
    check("bins", bins, ("E",), INDICES, x.device)
    return top_k


def count_rows(layout: Layout) -> int:
    """For a padded layout, this waits for the device."""
    if layout.padded_bins is not None:
        return check_int("padded_bins[-1]", int(layout.padded_bins[-1]), 0, 2**63 - 1) if layout.bins.shape[0] else 0
    return layout.indices.shape[0] if layout.capacity is None else layout.bins.shape[0] * layout.capacity


def locate_reference(layout: Layout) -> Tensor:
    indices, bins, top_k, padded_bins, capacity = layout
    rows = positions = torch.arange(len(indices))
    if layout.has_padding:
        ends = (capacity or 0) * torch.arange(1, len(bins) + 1) if padded_bins is None else padded_bins.long()
        experts = torch.searchsorted(bins.long().contiguous(), positions, right=True)
        rows = F.pad(ends, (1, 0))[experts] + positions - F.pad(bins, (1, 0))[experts]
        rows = rows.where(rows < F.pad(ends, (0, 1))[experts], -1)
    named = (indices >= 0) & (indices.long() < len(indices))
    return torch.full_like(rows, -1).index_put((indices[named].long(),), rows[named]).view(-1, top_k)


@triton.jit
def _find_runs(ends: tl.tensor, E: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The run that holds each of the BLOCK places from `first` on, or E. Run e ends at `ends[e]`.

    A binary search would wait for memory at every step. This waits once, to bracket the block, and then walks in cache.
    """
    lanes = tl.arange(0, BLOCK)
    low, high = 0, 0
    for start in range(0, E, BLOCK):
        end = tl.load(ends + start + lanes, mask=start + lanes < E)
        low += tl.sum(((start + lanes < E) & (end <= first)).to(tl.int32), 0)
        high += tl.sum(((start + lanes < E) & (end < first + BLOCK)).to(tl.int32), 0)
    runs = tl.full([BLOCK], low, tl.int32)
    for e in range(low, high):
        runs += (tl.load(ends + e) <= first + lanes).to(tl.int32)
    return runs


@triton.jit
def _bounds(ends: tl.tensor, length: tl.tensor, E: tl.tensor, runs: tl.tensor) -> tl.tuple:
    """Where `runs` start and end, by `ends`, or else if all have that `length`. Runs past the last are empty."""
    if ends is None:
        start = runs.to(tl.int64) * length
        end = start + length
    else:
        start = tl.load(ends + runs - 1, mask=(runs > 0) & (runs < E), other=0).to(tl.int64)
        end = tl.load(ends + runs, mask=runs < E).to(tl.int64)
    return start, tl.where(runs < E, end, start)


@triton.jit(do_not_specialize=["capacity", "N", "L", "E"])
def _locate_kernel(
    indices: tl.tensor,
    bins: tl.tensor,
    padded_bins: tl.tensor,
    row_of_slot: tl.tensor,
    owners: tl.tensor,
    capacity: tl.tensor,
    N: tl.tensor,
    L: tl.tensor,
    E: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The first programs take a block of positions each, and the rest a block of rows."""
    wait_for_inputs()
    start_next_kernel()
    first = tl.program_id(0).to(tl.int64) * BLOCK
    if first < N:
        positions = first + tl.arange(0, BLOCK)
        slots = tl.load(indices + positions, mask=positions < N, other=-1)
        rows = positions
        if bins is not None:
            experts = _find_runs(bins, E, first, BLOCK)
            start, end = _bounds(padded_bins, capacity, E, experts)
            rows += start - _bounds(bins, None, E, experts)[0]
            rows = tl.where(rows < end, rows, -1)
        tl.store(row_of_slot + slots, rows, mask=(slots >= 0) & (slots < N))
    elif owners is not None:
        first -= tl.cdiv(N, BLOCK).to(tl.int64) * BLOCK
        rows = first + tl.arange(0, BLOCK)
        experts = (rows // capacity).to(tl.int32) if padded_bins is None else _find_runs(padded_bins, E, first, BLOCK)
        start, end = _bounds(bins, None, E, experts)
        taken = rows - _bounds(padded_bins, capacity, E, experts)[0] < end - start
        tl.store(owners + rows, tl.where(taken, experts, -1), mask=rows < L)


def _index_dtype(L: int) -> torch.dtype:
    return torch.int32 if L < 2**31 else torch.int64


def _fake_locate(layout: Layout, L: int, find_padding: bool) -> tuple[Tensor, Tensor | None]:
    indices, top_k = layout.indices, layout.top_k
    row_of_slot = indices.new_empty(indices.shape[0] // top_k, top_k, dtype=_index_dtype(L))
    return row_of_slot, indices.new_empty(L, dtype=torch.int32) if find_padding and layout.has_padding else None


@traceable(_fake_locate)
@replayed
def locate(layout: Layout, L: int, find_padding: bool) -> tuple[Tensor, Tensor | None]:
    """The row of each slot [T, K], -1 if it is dropped; and a number for each of the L rows, -1 if it is padding.

    The second is None unless it is asked for and the layout has padding.
    """
    indices, bins, top_k, padded_bins, capacity = layout
    N, E, device = indices.shape[0], bins.shape[0], indices.device
    check_slots(N // top_k, top_k)
    find_padding = find_padding and layout.has_padding
    if not has_kernels(indices):
        row_of_slot = locate_reference(layout).to(_index_dtype(L))
        return row_of_slot, owners_reference(row_of_slot, L) if find_padding else None
    row_of_slot = empty(indices, N // top_k, top_k, dtype=_index_dtype(L))
    owners = empty(indices, L, dtype=torch.int32) if find_padding else None
    lists = [t if t is None else t.contiguous() for t in (indices, bins if layout.has_padding else None, padded_bins)]
    programs = cdiv(N, _BLOCK) + (0 if owners is None else cdiv(L, _BLOCK))
    arguments = *lists, row_of_slot, owners, capacity or 0, N, L, E
    launch(_locate_kernel, programs, device, *arguments, BLOCK=_BLOCK, num_warps=_BLOCK // 32)
    return row_of_slot, owners
