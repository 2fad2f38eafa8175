"""The portable kernels' tiles: a pure function of the job's shapes and the card."""

from typing import NamedTuple

from torch import Tensor

from .._runtime import Target, cdiv, next_power_of_2
from ..job import Job


class Tiles(NamedTuple):
    """An M x N tile of the result, summed DEPTH terms at a time."""

    M: int
    N: int
    DEPTH: int
    num_warps: int
    num_stages: int


def is_thin(job: Job) -> bool:
    """Whether experts have so few rows that a product takes as long as reading their weights."""
    return not job.over_rows and job.rows <= 24 * job.b.shape[0]


def has_few_columns(job: Job) -> bool:
    """Whether the result has so few columns, as for LoRA, that it takes as long as reading the rows."""
    return job.gate is None and job.width <= 64


def choose_tiles(job: Job, card: Target) -> Tiles:
    stages = _stages(card)
    if has_few_columns(job) and job.x.itemsize == 2 and _has_wide_loads(job.x):
        N = max(next_power_of_2(job.width), 16)
        return Tiles(128, N, 64, 4, stages) if job.over_rows else Tiles(128, N, 64, 4, stages + 1)
    if job.x.itemsize == 4 or job.width % 16 or not _has_wide_loads(job.x, job.b, job.out, job.up, *job.terms[1:]):
        return Tiles(64, 64, 64 // job.x.itemsize, 4, stages)
    N = 128 if job.weights is None else 64
    if is_thin(job):  # memory is 3% faster in runs of 256 bytes than of 128
        return Tiles(32, N, 128, 4, stages)
    if not job.over_rows and job.rows < 64 * job.b.shape[0]:
        return Tiles(64, N, 64, 4, stages)
    if card.arch == "sm_90":  # wgmma reads its operands from shared memory, which leaves registers for a larger tile
        return Tiles(128, 256, 64, 8, 4)
    return Tiles(128, N, 64, 8, stages)


def count_programs(job: Job, tiles: Tiles, count: int, card: Target) -> int:
    """For `count` tiles. A program takes a few, so that one's stores leave while the next one's loads arrive."""
    if is_thin(job) or has_few_columns(job):  # there is little to store, and programs that end singly keep memory busy
        return count
    if tiles.N == 256:  # only one such program fits a multiprocessor
        return min(count, card.multiprocessors)
    return min(count, card.multiprocessors * max(cdiv(count, card.multiprocessors * 4), 8))


def search_lanes(job: Job, tiles: Tiles) -> int:
    """A program that takes many tiles moves few experts at a time, and one warp's search needs no barriers."""
    if tiles.N == 256:
        return 32
    return 128 if len(job.offsets) < 512 else 512


def decode_tiles(x: Tensor, w: Tensor, ids: Tensor, gated: bool, card: Target) -> Tiles:
    """Narrow where one token's few experts must occupy every multiprocessor, and deep enough to keep memory busy."""
    (_, inner, columns), rows = w.shape, max(next_power_of_2(ids.shape[0]), 16)
    stages = _stages(card)
    warps = 8 if rows == 64 and card.arch != "sm_90" else 4  # without wgmma, the operands need registers too
    if w.itemsize == 4 or not _has_wide_loads(x, w):
        return Tiles(rows, 64, 32, 4, stages)
    if w.stride(1) != 1:
        wide = gated or ids.shape[1] * columns > 64 * card.multiprocessors
        return Tiles(rows, 128, 128, warps, stages) if wide else Tiles(rows, 64, 128, warps, stages + 1)
    if rows > 16:
        return Tiles(rows, 128, 128, warps, stages)
    return Tiles(rows, 32, 128, 2, stages + 1) if gated and inner <= 2048 else Tiles(rows, 32, 256, 2, stages)


def _stages(card: Target) -> int:
    return 2 if card.arch.startswith("gfx") else 3


def _has_wide_loads(*matrices: Tensor | None) -> bool:
    """Triton loads 16 bytes at a time only if it knows that the dense size and other strides are multiples of 16."""
    return all(
        t.data_ptr() % 16 == 0
        and [stride for stride in t.stride() if stride % 16] == [1]
        and t.shape[t.stride().index(1)] % 16 == 0
        for t in matrices
        if t is not None
    )
