"""Both products of a layer for a few tokens, straight from their ids, since a sort would cost more than it saves.

Row r is slot r. The first slot to name an expert multiplies for the next ones too, so its weights are read once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._runtime import Target, cdiv, launch, wait_for_inputs
from ..gates import Gate
from ..gather import tokens_of
from .epilogues import finish
from .mainloop import matrix, multiply_rows, precision
from .tiles import decode_tiles

MAX_SLOTS = tl.constexpr(128)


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
    wait_for_inputs()
    WIDTH: tl.constexpr = N if GATE is None else N // 2
    across = tl.cdiv(width, WIDTH)
    own, first = tl.program_id(0) // across, tl.program_id(0) % across * WIDTH
    slots = tl.arange(0, MAX_SLOTS)
    expert, others = tl.load(ids + own), tl.load(ids + slots, slots < slot_count, other=-1)
    routed = (expert >= 0) & (expert < experts)
    if row_of_slot is not None:
        tl.store(row_of_slot + own, tl.where(routed, own, -1), first == 0)
    same = (others == expert).to(tl.int32)
    before = tl.sum(tl.where(slots < own, same, 0), 0)
    if routed and before % M == 0:
        place = tl.where(same > 0, tl.cumsum(same, 0) - 1 - before, -1)
        slot = tl.max(tl.where(place[None, :] == tl.arange(0, M)[:, None], slots[None, :], -1), 1)
        token = tokens_of(slot, TOP_K)
        total = multiply_rows(x, token, w, expert, first, width, inner, inner, WIDTH, N, DEPTH, PRECISION)
        finish(total, out, None, slot, slot >= 0, first, width, GATE)


def run(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, gate: Gate, card: Target) -> tuple[Tensor, Tensor]:
    row_of_slot = torch.empty_like(ids, dtype=torch.int32)
    a = _multiply(x, gate_up, ids, None, gate, ids.shape[1], card)
    return _multiply(a, down, ids, row_of_slot, None, 1, card), row_of_slot


def _multiply(
    x: Tensor, w: Tensor, ids: Tensor, row_of_slot: Tensor | None, gate: Gate | None, top_k: int, card: Target
) -> Tensor:
    (experts, inner, columns), slot_count, parts = w.shape, ids.numel(), 2 if gate else 1
    out = x.new_empty(slot_count, columns // parts)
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
