"""The grouped GEMM in plain Triton, for any GPU, dtype, width and strides."""

from torch import Tensor

from .._launch import launch
from .._runtime import Target, cdiv, next_power_of_2
from ..job import Job
from . import decode as decode
from .kernels import rows_kernel, weights_kernel
from .mainloop import expert_weights, matrix, precision
from .tiles import choose_tiles, count_programs, search_lanes


def run(job: Job, card: Target) -> Tensor | None:
    x, gather = job.x, job.gather
    tiles = choose_tiles(job, card)
    tile_width = tiles.N // 2 if job.gated else tiles.N
    across = cdiv(job.width, tile_width)
    programs = count_programs(job, tiles, job.tiles_down(tiles.M) * across, card)
    args: tuple[object, ...] = (
        matrix(x),
        matrix(job.b) if job.over_rows else expert_weights(job.b, job.terms.bias, job.up),
        matrix(job.out),
        gather and gather.slots,
        job.slot_count,
        x.shape[1],
        job.width,
        *job.groups,
    )
    constants = {"TOP_K": gather.top_k if gather else 1, "PRECISION": precision(x), **tiles._asdict()}
    if x.itemsize == 4:
        constants |= card.register_limit(255)
    if job.over_rows:
        launch(weights_kernel, programs, x.device, *args, **constants)
        return None
    more, dweights, lanes = job.terms.x, job.new_dweights(across), search_lanes(job, tiles)
    more_inner = 0 if more is None else more.shape[1]
    args += (matrix(more), expert_weights(job.terms.w), more_inner, job.h, job.dh, job.weights, dweights)
    constants["MORE_DEPTH"] = min(tiles.DEPTH, max(next_power_of_2(more_inner), 16))
    launch(rows_kernel, programs, x.device, *args, GATE=job.gate, WIDTH=tile_width, LANES=lanes, **constants)
    return dweights
