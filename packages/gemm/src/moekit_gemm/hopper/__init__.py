"""The grouped GEMM for Hopper, in Gluon: one persistent kernel, whose warps each keep to one role.

A tile is 192 x 256, which fills both the register file and shared memory. Read `blocks`, `product` and `ring` first,
then the roles in the order in which a tile meets them: `loader`, `gatherer`, `consumer` with `epilogues`, and `storer`.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .._launch import launch, wait_for_inputs
from .._runtime import Target, cdiv
from ..auxiliary import zeros
from ..job import Job
from ..schedule import Groups
from .blocks import addressable, describe_experts, describe_rows
from .board import allocate_board
from .consumer import consume_tiles
from .gatherer import count_fillers, gather_tiles
from .loader import load_tiles
from .product import Product
from .ring import allocate_ring
from .storer import store_tiles


@gluon.jit(
    do_not_specialize=["experts", "rows", "spare", "x_stride", "slot_count", "a_width", "more_steps", "out_width"]
)
def _hopper_kernel(
    a: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
    h: gl.tensor,
    dh: gl.tensor,
    up: gl.tensor,
    more_a: gl.tensor,
    more_b: gl.tensor,
    bias: gl.tensor,
    x: gl.tensor,
    x_stride: gl.tensor,
    slots: gl.tensor,
    slot_count: gl.tensor,
    weights: gl.tensor,
    dweights: gl.tensor,
    a_width: gl.tensor,
    more_steps: gl.tensor,
    out_width: gl.tensor,
    offsets: gl.tensor,
    experts: gl.tensor,
    rows: gl.tensor,
    spare: gl.tensor,
    tickets: gl.tensor,
    TOP_K: gl.constexpr,
    GATE: gl.constexpr,
    OVER_ROWS: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    GATED: gl.constexpr,
    NARROW: gl.constexpr,
) -> None:
    # Built in the call, since assigning a tuple to a name would turn its constants into run-time values.
    _take_roles(
        Product(
            a, b, out, h, dh, up, more_a, more_b, bias, x, x_stride, slots, slot_count, weights, dweights,
            a_width, more_steps, out_width, TOP_K, GATE, OVER_ROWS, TRANSPOSED, GATED, NARROW,
        ),
        Groups(offsets, experts, rows, spare),
        tickets,
    )  # fmt: skip


@gluon.jit
def _take_roles(p: gl.tuple, groups: gl.tuple, tickets: gl.tensor) -> None:
    ring, board = allocate_ring(p.b.dtype, count_fillers(p.x)), allocate_board()
    wait_for_inputs()
    gl.warp_specialize(
        [
            (consume_tiles, (p, ring, board, gl.constexpr(0))),
            (consume_tiles, (p, ring, board, gl.constexpr(1))),
            (gather_tiles, (p, ring, board)),
            (load_tiles, (p, ring, board, groups, tickets)),
            (store_tiles, (p, ring, board)),
        ],
        worker_num_warps=[4, 2, 1, 1],
        worker_num_regs=[224, 56, 56, 56],
    )


def takes(job: Job) -> bool:
    """Whether the copy engine can address every matrix of the job."""
    rows = (job.x, job.b) if job.over_rows else (job.x, job.out, job.h, job.dh, job.terms.x, job.terms.bias)
    experts = (_as_stored(w, job) for w in (job.experts, job.up, job.terms.w) if w is not None)
    return (
        job.x.itemsize == 2
        and min(job.rows, job.x.numel(), job.experts.numel()) > 0
        and job.x.shape[0] * job.x.stride(0) < 2**34
        and job.x.shape[1] % 8 == job.width % 8 == 0
        and all(matrix is None or addressable(matrix) for matrix in (*rows, *experts))
    )


def pays(job: Job) -> bool:
    """Whether the job lasts longer than the host takes to encode its descriptors."""
    _, inner, outer = job.experts.shape
    return max(job.rows, 256 * min(job.rows, len(job.experts))) * inner * outer > 2**32


def run(job: Job, card: Target) -> Tensor | None:
    x, gather, gate, more = job.x, job.gather, job.gate, job.terms.x
    halves = gate.parts if gate and not gate.interleaved else 1
    b_halves = halves if job.gated and job.up is None else 1
    experts, up, more_b = (_experts(w, job, b_halves) for w in (job.experts, job.up, job.terms.w))
    b, out = (_rows(job.b), experts) if job.over_rows else (experts, _rows(job.out))
    h, dh = _rows(job.h, halves), _rows(job.dh, halves)

    tile_width = 128 if job.gated else 256
    across = cdiv(job.width, tile_width)
    tiles = job.tiles_down(192) * across
    dweights = job.new_dweights(2 * across)
    # Tiles differ in cost, so programs draw them from a counter. For a few tiles, zeroing one costs more than it saves.
    tickets = zeros(x, 1, dtype=torch.int32) if tiles > 4 * card.multiprocessors else None
    launch(
        _hopper_kernel,
        min(tiles, card.multiprocessors),
        x.device,
        job.terms.bias,
        *((x, x.stride(0), gather.slots) if gather else (None, 0, None)),
        job.slot_count,
        job.weights,
        dweights,
        x.shape[1],
        0 if more is None else cdiv(more.shape[1], 64),
        job.width,
        *job.groups,
        tickets,
        descriptors=(None if gather else _rows(x), b, out, h, dh, up, _rows(more), more_b),
        TOP_K=gather.top_k if gather else 1,
        GATE=gate,
        OVER_ROWS=job.over_rows,
        TRANSPOSED=_is_transposed(job),
        GATED=job.gated,
        NARROW=0 < job.width % tile_width <= tile_width // 2,
        num_warps=4,
    )
    return dweights


def _is_transposed(job: Job) -> bool:
    return job.experts.stride(2) != 1


def _as_stored(w: Tensor, job: Job) -> Tensor:
    """All of a job's weights must lie the same way round, since one mainloop reads them."""
    return w.mT if _is_transposed(job) else w


def _experts(w: Tensor | None, job: Job, parts: int) -> object:
    if w is None:
        return None
    return describe_experts(w.mT, row_parts=parts) if _is_transposed(job) else describe_experts(w, column_parts=parts)


def _rows(x: Tensor | None, parts: int = 1) -> object:
    return None if x is None else describe_rows(x, parts)
