"""The portable kernels' tiles: a pure function of the job's shapes and the card."""

from typing import NamedTuple

from torch import Tensor

from .._runtime import Target, next_power_of_2
from ..job import Job


class Tiles(NamedTuple):
    """An M x N tile of the result, summed DEPTH terms at a time."""

    M: int
    N: int
    DEPTH: int
    num_warps: int
    num_stages: int


def choose_tiles(job: Job, card: Target) -> Tiles:
    stages = 2 if card.arch.startswith("gfx") else 3
    if job.x.itemsize == 4 or not _has_wide_loads(job):
        shallow = job.x.itemsize == 4 and card.arch not in ("sm_86", "sm_89")  # where ptxas spills at that depth
        return Tiles(64, 64, 16 if shallow else 32, 4, stages)
    if not job.over_rows and job.rows < 64 * job.b.shape[0]:
        return Tiles(64, 64 if job.weights is not None else 128, 64, 4, stages)
    if card.arch == "sm_90":  # wgmma reads its operands from shared memory, which leaves registers for a larger tile
        return Tiles(128, 256, 64, 8, 4)
    return Tiles(128, 64 if job.weights is not None else 128, 64, 8, stages)


def decode_tiles(w: Tensor, tokens: int, parts: int, card: Target) -> Tiles:
    """Narrow, so that one token's few experts still occupy every multiprocessor, but 128 bytes or more at a stretch."""
    stages, rows = 2 if card.arch.startswith("gfx") else 4, max(next_power_of_2(tokens), 16)
    if w.stride(1) != 1:
        return Tiles(rows, parts * 128 // w.itemsize, 256 // w.itemsize // parts, 4, stages)
    return Tiles(rows, 32 if rows == 16 else 64, 256 // w.itemsize, 2 if rows == 16 else 4, stages)


def _has_wide_loads(job: Job) -> bool:
    """Triton loads 16 bytes at a time only if it knows that sizes and strides are multiples of 16."""
    matrices = [t for t in (job.x, job.b, job.out) if t is not None]
    return job.x.shape[1] % 16 == job.width % 16 == 0 and all(
        t.data_ptr() % 16 == 0 and sum(stride % 16 for stride in t.stride()) == 1 for t in matrices
    )
