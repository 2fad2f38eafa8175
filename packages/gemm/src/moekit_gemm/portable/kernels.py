"""The two kernels: products of rows, and weight gradients. Programs take the tiles in turn."""

import triton
import triton.language as tl

from .._launch import wait_for_inputs
from ..gather import existing, read_slots, slots_of, tokens_of
from ..headroom import row_units
from ..schedule import Groups, row_tile, weight_tile
from .epilogues import finish, gate_gradient
from .mainloop import multiply_rows, pointers


@triton.jit(do_not_specialize=["slot_count", "experts", "rows", "spare"])
def rows_kernel(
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
    more_x: tl.tuple,
    more_w: tl.tuple,
    more_inner: tl.tensor,
    h: tl.tensor,
    dh: tl.tensor,
    weights: tl.tensor,
    dweights: tl.tensor,
    GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    MORE_DEPTH: tl.constexpr,
    TOP_K: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A tile takes N columns of `w` to make WIDTH of the result."""
    wait_for_inputs()
    FOLLOWS: tl.constexpr = GATE if weights is None else None  # the gate that the product feeds
    groups, across, lanes = Groups(offsets, experts, rows, spare), tl.cdiv(width, WIDTH), tl.arange(0, LANES)
    ticket = tl.program_id(0)
    tile, cursor = row_tile(ticket, (-spare, tl.cast(0, tl.int32)), lanes, groups, inner, across, M, 1)
    while tile.m < tile.m_end:
        m, first = tile.m + tl.arange(0, M), tile.n * WIDTH
        slot = slots_of(m, tile.m_end, slots, slot_count)
        token, e, total = tokens_of(slot, TOP_K), tile.expert, tl.zeros([M, N], tl.float32)
        exists = (e >= 0) & (e < experts)
        total = multiply_rows(total, x, token, w, e, first, width, inner, exists, WIDTH, FOLLOWS, DEPTH, PRECISION)
        if more_x is not None:
            row = tl.where(m < tile.m_end, m, -1)
            total = multiply_rows(
                total, more_x, row, more_w, e, first, width, more_inner, exists, WIDTH, FOLLOWS, MORE_DEPTH, PRECISION
            )
        if weights is None:
            finish(total, out, h, m, m < tile.m_end, first, width, GATE)
        else:
            weight = tl.load(weights + slot, slot >= 0, other=0).to(tl.float32)[:, None]
            unit = row_units((total,), tl.cast(0, h.dtype.element_ty))[:, None]
            da = (total * (1 / unit)).to(h.dtype.element_ty)
            dweight = gate_gradient(da, unit, weight, out, h, dh, m, m < tile.m_end, first, width, GATE)
            if dweights is not None:
                tl.store(dweights + tile.n.to(tl.int64) * slot_count + slot, dweight, slot >= 0)
        ticket += tl.num_programs(0)
        tile, cursor = row_tile(ticket, cursor, lanes, groups, inner, across, M, 1)


@triton.jit(do_not_specialize=["slot_count", "experts", "rows", "spare"])
def weights_kernel(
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
    wait_for_inputs()
    groups, across = Groups(offsets, experts, rows, spare), tl.cdiv(width, N)
    for ticket in range(tl.program_id(0), experts * tl.cdiv(height, M) * across, tl.num_programs(0)):
        tile = weight_tile(ticket, groups, height, across, M, 1)
        m, n, k = tile.m + tl.arange(0, M), tile.n * N + tl.arange(0, N), tl.arange(0, DEPTH)
        # Slots are read two steps ahead of their rows. Triton's pipeliner takes one of those steps back.
        token = tokens_of(slots_of(tile.k + k, tile.k_end, slots, slot_count), TOP_K)
        ahead = read_slots(tile.k + DEPTH + k, tile.k_end, slots)
        total = tl.zeros([M, N], tl.float32)
        for first in range(tile.k, tile.k_end, DEPTH):
            row = first + k
            left = tl.load(
                pointers(x.data, token, m, x.strides), (token >= 0)[:, None] & (m < height)[None, :], other=0
            )
            inside = (row < tile.k_end)[:, None] & (n < width)[None, :]
            right = tl.load(pointers(dy.data, row, n, dy.strides), inside, other=0)
            token, ahead = tokens_of(existing(ahead, slot_count), TOP_K), read_slots(row + 2 * DEPTH, tile.k_end, slots)
            total = tl.dot(left.T, right, total, input_precision=PRECISION)
        place = pointers(out.data + tile.expert.to(tl.int64) * out.strides[0], m, n, out.strides[1:])
        tl.store(place, total, (m < height)[:, None] & (n < width)[None, :])
