"""The grouped GEMM in plain Triton, for any GPU, dtype, width and strides. Each program computes one tile."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._runtime import Target, cdiv, launch
from .gather import existing, read_slots, slots_of, tokens_of
from .job import Job
from .schedule import Groups, row_tile, weight_tile
from .tiles import choose_tiles


class _Matrix(NamedTuple):
    data: Tensor
    strides: tuple[int, ...]


@triton.jit(do_not_specialize=["slot_count", "experts", "rows", "spare"])
def _rows_kernel(
    x: tl.tuple,
    w: tl.tuple,
    out: tl.tuple,
    slots: tl.tensor,
    slot_count: tl.tensor,
    inner: tl.tensor,
    width: tl.tensor,
    offsets: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    spare: tl.tensor,
    h: tl.tensor,
    dh: tl.tensor,
    weights: tl.tensor,
    dweights: tl.tensor,
    GATE: tl.constexpr,
    LANES: tl.constexpr,
    TOP_K: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    GATED: tl.constexpr = GATE is not None and weights is None  # then N columns of w make N / 2 of the result
    WIDTH: tl.constexpr = N // 2 if GATED else N
    groups, cursor = Groups(offsets, experts, rows, spare), (-spare, tl.cast(0, tl.int32))
    tile, _ = row_tile(tl.program_id(0), cursor, tl.arange(0, LANES), groups, inner, tl.cdiv(width, WIDTH), M, 1)
    if tile.m >= tile.m_end:
        return
    m, j, k = tile.m + tl.arange(0, M), tl.arange(0, N), tl.arange(0, DEPTH)
    n = tile.n * WIDTH + j % WIDTH
    slot = slots_of(m, tile.m_end, slots, slot_count)
    token = tokens_of(slot, TOP_K)
    a = _pointers(x.data, token, k, x.strides)
    b = _pointers(w.data + tile.expert.to(tl.int64) * w.strides[0], k, n + j // WIDTH * width, w.strides[1:])
    total = tl.zeros([M, N], tl.float32)
    for done in range(0, tile.k_end, DEPTH):
        left = tl.load(a, (token >= 0)[:, None] & (k < inner - done)[None, :], other=0)
        right = tl.load(b, (k < inner - done)[:, None] & (n < width)[None, :], other=0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        a += DEPTH * tl.cast(x.strides[1], tl.int64)
        b += DEPTH * tl.cast(w.strides[1], tl.int64)

    if weights is None:
        _finish(total, out, h, m, tile.m_end, tile.n * WIDTH, width, GATE)
    else:
        weight = tl.load(weights + slot, slot >= 0, other=0).to(tl.float32)[:, None]
        da = total.to(h.dtype.element_ty)
        dweight = _gate_gradient(da, weight, out, h, dh, m, tile.m_end, tile.n * N, width, GATE)
        if dweights is not None:
            tl.store(dweights + tile.n.to(tl.int64) * slot_count + slot, dweight, slot >= 0)


@triton.jit
def _finish(
    total: tl.tensor,
    out: tl.tuple,
    h: tl.tensor,
    m: tl.tensor,
    m_end: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    GATE: tl.constexpr,
) -> None:
    """Store `total`, or its activation, at rows `m` and the columns from `first` on."""
    n = first + tl.arange(0, total.shape[1] // (1 if GATE is None else 2))
    inside = (m < m_end)[:, None] & (n < width)[None, :]
    if GATE is not None:
        gate, up = _halves(total)
        if h is not None:
            tl.store(_pointers(h, m, n, (2 * width, 1)), gate, inside)
            tl.store(_pointers(h + width, m, n, (2 * width, 1)), up, inside)
        total = GATE(gate, up, _sigmoid)[0]
    tl.store(_pointers(out.data, m, n, out.strides), total, inside)


@triton.jit
def _gate_gradient(
    da: tl.tensor,
    weight: tl.tensor,
    out: tl.tuple,
    h: tl.tensor,
    dh: tl.tensor,
    m: tl.tensor,
    m_end: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    GATE: tl.constexpr,
) -> tl.tensor:
    """Store `dh` and the weighted activation, and return each row's share of its weight's gradient.

    It takes 32 columns at a time, since more would not fit in registers.
    """
    if da.shape[1] > 32:
        left, right = _halves(da)
        dweight = _gate_gradient(left, weight, out, h, dh, m, m_end, first, width, GATE)
        return dweight + _gate_gradient(right, weight, out, h, dh, m, m_end, first + left.shape[1], width, GATE)
    else:
        n = first + tl.arange(0, da.shape[1])
        inside = (m < m_end)[:, None] & (n < width)[None, :]
        in_h = m.to(tl.int64)[:, None] * (2 * width) + n[None, :]
        gate, up = tl.load(h + in_h, inside, other=0), tl.load(h + in_h + width, inside, other=0)
        a, by_gate, by_up = GATE(gate.to(tl.float32), up.to(tl.float32), _sigmoid)
        if dh is not None:
            tl.store(dh + in_h, da * weight * by_gate, inside)
            tl.store(dh + in_h + width, da * weight * by_up, inside)
        if out is not None:
            tl.store(_pointers(out.data, m, n, out.strides), a * weight, inside)
        return tl.sum(da * a, 1)


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit(do_not_specialize=["slot_count", "experts", "rows", "spare"])
def _weights_kernel(
    x: tl.tuple,
    dy: tl.tuple,
    out: tl.tuple,
    slots: tl.tensor,
    slot_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    offsets: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    spare: tl.tensor,
    TOP_K: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile = weight_tile(tl.program_id(0), Groups(offsets, experts, rows, spare), height, tl.cdiv(width, N), M, 1)
    m, n, k = tile.m + tl.arange(0, M), tile.n * N + tl.arange(0, N), tl.arange(0, DEPTH)
    # Slots are read two steps ahead of their rows. Triton's pipeliner takes one of those steps back.
    token = tokens_of(slots_of(tile.k + k, tile.k_end, slots, slot_count), TOP_K)
    ahead = read_slots(tile.k + DEPTH + k, tile.k_end, slots)
    total = tl.zeros([M, N], tl.float32)
    for first in range(tile.k, tile.k_end, DEPTH):
        row = first + k
        left = tl.load(_pointers(x.data, token, m, x.strides), (token >= 0)[:, None] & (m < height)[None, :], other=0)
        inside = (row < tile.k_end)[:, None] & (n < width)[None, :]
        right = tl.load(_pointers(dy.data, row, n, dy.strides), inside, other=0)
        token, ahead = tokens_of(existing(ahead, slot_count), TOP_K), read_slots(row + 2 * DEPTH, tile.k_end, slots)
        total = tl.dot(left.T, right, total, input_precision=PRECISION)
    place = _pointers(out.data + tile.expert.to(tl.int64) * out.strides[0], m, n, out.strides[1:])
    tl.store(place, total, (m < height)[:, None] & (n < width)[None, :])


@triton.jit
def _pointers(data: tl.tensor, rows: tl.tensor, columns: tl.tensor, strides: tl.tuple) -> tl.tensor:
    return data + rows.to(tl.int64)[:, None] * strides[0] + columns.to(tl.int64)[None, :] * strides[1]


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


def run(job: Job, card: Target) -> Tensor | None:
    x, gather = job.x, job.gather
    tiles = choose_tiles(job, card)
    across = cdiv(job.width, tiles.N // 2 if job.gated else tiles.N)
    programs = job.tiles_down(tiles.M) * across
    matrices = [None if t is None else _Matrix(t, t.stride()) for t in (x, job.b, job.out)]
    args = (*matrices, gather and gather.slots, job.slot_count, x.shape[1], job.width, *job.groups)
    tf32 = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    constants = {"TOP_K": gather.top_k if gather else 1, "PRECISION": "tf32" if tf32 else "ieee", **tiles._asdict()}
    if job.over_rows:
        launch(_weights_kernel, programs, x.device, *args, **constants)
        return None
    dweights = job.new_dweights(across)
    lanes = 128 if job.offsets.shape[0] < 512 else 512
    args += (job.h, job.dh, job.weights, dweights)
    launch(_rows_kernel, programs, x.device, *args, GATE=job.gate and job.gate.kernel, LANES=lanes, **constants)
    return dweights
