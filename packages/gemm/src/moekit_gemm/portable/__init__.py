"""The grouped GEMM in plain Triton, for any GPU, dtype, width and strides."""

from torch import Tensor

from .._launch import launch
from .._runtime import Target, cdiv
from ..job import Job
from . import decode as decode
from .kernels import rows_kernel, weights_kernel
from .mainloop import matrix, precision
from .tiles import choose_tiles, count_programs


def run(job: Job, card: Target) -> Tensor | None:
    x, gather = job.x, job.gather
    tiles = choose_tiles(job, card)
    across = cdiv(job.width, tiles.N // 2 if job.gated else tiles.N)
    programs = count_programs(job, tiles, job.tiles_down(tiles.M) * across, card)
    args = (
        *map(matrix, (x, job.b, job.out)),
        gather and gather.slots,
        job.slot_count,
        x.shape[1],
        job.width,
        *job.groups,
    )
    constants = {"TOP_K": gather.top_k if gather else 1, "PRECISION": precision(x), **tiles._asdict()}
    if job.over_rows:
        launch(weights_kernel, programs, x.device, *args, **constants)
        return None
    dweights = job.new_dweights(across)
    # A program that takes many tiles moves few experts at a time, and one warp's search needs no barriers.
    lanes = 32 if programs <= 2 * card.multiprocessors and tiles.M == 128 else 128 if len(job.offsets) < 512 else 512
    args += (job.h, job.dh, job.weights, dweights)
    launch(rows_kernel, programs, x.device, *args, GATE=job.gate and job.gate.kernel, LANES=lanes, **constants)
    return dweights
