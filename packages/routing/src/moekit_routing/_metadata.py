"""Fills the buffer of triton_bench's `ExptData`, which lists the tiles of a grouped GEMM."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from ._checks import INDICES, check, check_int
from ._launch import launch, wait_for_inputs
from ._on_chip import find_run
from ._replay import empty, replayed
from ._router import MAX_EXPERTS
from ._runtime import cdiv, has_kernels
from ._tiles import bins
from ._trace import traceable

_MAX_TILES = 2**15  # of one expert, since a tile's number takes the upper half of an int32


def bound_tiles(n_rows: int, block_m: int, E: int) -> int:
    """The most tiles that `n_rows` can need: every expert but one has a single row."""
    singles = min(n_rows, E - 1)
    return singles + cdiv(n_rows - singles, block_m)


def metadata_reference(counts: Tensor, most_tiles: int, block_m: int) -> Tensor:
    counts = counts.long()
    tiles = (counts + block_m - 1) // block_m
    blocks = [(b << 16) + e for e, n in enumerate(tiles.clamp(max=most_tiles).tolist()) for b in range(n)]
    totals = [F.pad(sizes.cumsum(0), (1, 0)) for sizes in (counts, tiles)]
    return torch.cat([counts, *totals, counts.new_tensor((blocks + [-1] * most_tiles)[:most_tiles])]).int()


@triton.jit(do_not_specialize=["most_tiles"])
def _metadata_kernel(
    hist: tl.tensor,
    buffer: tl.tensor,
    most_tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
    E: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    e = tl.arange(0, BINS)
    counts = tl.load(hist + e, mask=e < E, other=0).to(tl.int32)
    ends = tl.cumsum(tl.cdiv(counts, BLOCK_M), 0)
    tile = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert, first, inside = find_run(ends, tile)
    tl.store(buffer + 3 * E + 2 + tile, tl.where(inside, ((tile - first) << 16) + expert, -1), mask=tile < most_tiles)
    if tl.program_id(0) == 0:
        tl.store(buffer + e, counts, mask=e < E)
        tl.store(buffer + E, 0)
        tl.store(buffer + E + 1 + e, tl.cumsum(counts, 0), mask=e < E)
        tl.store(buffer + 2 * E + 1, 0)
        tl.store(buffer + 2 * E + 2 + e, ends, mask=e < E)


def _fake_metadata(counts: Tensor, E: int, n_rows: int, block_m: int) -> Tensor:
    return counts.new_empty(3 * E + 2 + bound_tiles(n_rows, block_m, E), dtype=torch.int32)


@traceable(_fake_metadata)
@replayed
def metadata(counts: Tensor, E: int, n_rows: int, block_m: int) -> Tensor:
    E = check_int("n_expts_tot", E, 1, MAX_EXPERTS)
    check("expt_hist", counts, (E,), INDICES)
    block_m = check_int("block_m", block_m, 1)
    n_rows = check_int(f"n_rows, at block_m={block_m},", n_rows, 0, min(_MAX_TILES * block_m, 2**31 - 1))
    most_tiles = bound_tiles(n_rows, block_m, E)
    if not has_kernels(counts):
        return metadata_reference(counts, most_tiles, block_m)
    buffer = empty(counts, 3 * E + 2 + most_tiles, dtype=torch.int32)
    programs, args = max(cdiv(most_tiles, 128), 1), (counts.contiguous(), buffer, most_tiles)
    launch(_metadata_kernel, programs, counts.device, *args, BLOCK_M=block_m, E=E, BINS=bins(E), BLOCK=128)
    return buffer
