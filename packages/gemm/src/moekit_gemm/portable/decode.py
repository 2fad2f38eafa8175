"""Both products of a layer for a few tokens, straight from their ids, since a sort would cost more than it saves.

Row r is slot r. The first slot to name an expert multiplies for the next ones too, so its weights are read once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._launch import launch, launches_overlap, start_next_kernel, wait_for_inputs
from .._replay import empty
from .._runtime import Target, cdiv
from ..gates import Gate
from ..gather import tokens_of
from .epilogues import finish
from .mainloop import matrix, multiply_rows, pointers, precision
from .tiles import DECODE_ROWS, decode_tiles

_MOST_SLOTS = tl.constexpr(128)


def decodes(ids: Tensor) -> bool:
    """Whether this suits these ids [T, K]: no expert has more rows than a tile, unless a token names it twice."""
    return ids.shape[0] <= DECODE_ROWS and ids.numel() <= _MOST_SLOTS.value


@triton.jit(do_not_specialize=["slot_count", "experts"])
def _decode_kernel(
    x: tl.tuple,
    w: tl.tuple,
    out: tl.tuple,
    ids: tl.tensor,
    row_of_slot: tl.tensor,
    slot_count: tl.tensor,
    experts: tl.tensor,
    inner: tl.tensor,
    width: tl.tensor,
    GATE: tl.constexpr,
    TOP_K: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    if GATE is not None:
        wait_for_inputs()
    start_next_kernel()  # so the second product starts beside the first, with all but its rows ready to be read
    WIDTH: tl.constexpr = N if GATE is None else N // 2
    across = tl.cdiv(width, WIDTH)
    own, first = tl.program_id(0) // across, tl.program_id(0) % across * WIDTH
    slots = tl.arange(0, _MOST_SLOTS)
    expert, others = tl.load(ids + own), tl.load(ids + slots, slots < slot_count, other=-1)
    routed = (expert >= 0) & (expert < experts)
    if row_of_slot is not None:
        tl.store(row_of_slot + own, tl.where(routed, own, -1), first == 0)
    same = (others == expert).to(tl.int32)
    before = tl.sum(tl.where(slots < own, same, 0), 0)
    leads = routed & (before % M == 0)
    if GATE is None and launches_overlap():
        _prefetch(w, expert, first, tl.where(leads, width, 0), inner, N, DEPTH)
        wait_for_inputs()
    if leads:
        place = tl.where(same > 0, tl.cumsum(same, 0) - 1 - before, -1)
        slot = tl.max(tl.where(place[None, :] == tl.arange(0, M)[:, None], slots[None, :], -1), 1)
        token = tokens_of(slot, TOP_K)
        total = multiply_rows(x, token, w, expert, first, width, inner, inner, WIDTH, N, DEPTH, PRECISION)
        finish(total, out, None, slot, slot >= 0, first, width, GATE)


@triton.jit
def _prefetch(
    w: tl.tuple,
    expert: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    N: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Start bringing the program's first weights into L2, so that memory stays busy between the two products."""
    n = first + tl.arange(0, N)
    for step in tl.static_range(2):
        k = step * DEPTH + tl.arange(0, DEPTH)
        at = pointers(w.data + expert.to(tl.int64) * w.strides[0], k, n, w.strides[1:])
        tl.load(at, (k < inner)[:, None] & (n < width)[None, :], volatile=True)


def run(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, gate: Gate, card: Target) -> tuple[Tensor, Tensor]:
    row_of_slot = empty(ids, *ids.shape, dtype=torch.int32)
    a = _multiply(x, gate_up, ids, None, gate, ids.shape[1], card)
    return _multiply(a, down, ids, row_of_slot, None, 1, card), row_of_slot


def _multiply(
    x: Tensor, w: Tensor, ids: Tensor, row_of_slot: Tensor | None, gate: Gate | None, top_k: int, card: Target
) -> Tensor:
    (experts, inner, columns), slot_count, parts = w.shape, ids.numel(), 2 if gate else 1
    out = empty(x, slot_count, columns // parts)
    tiles = decode_tiles(w, card)
    launch(
        _decode_kernel,
        slot_count * cdiv(columns, tiles.N),
        x.device,
        *map(matrix, (x, w, out)),
        *(ids, row_of_slot, slot_count, experts, inner, columns // parts),
        GATE=gate and gate.kernel,
        TOP_K=top_k,
        PRECISION=precision(x),
        **tiles._asdict(),
    )
    return out
