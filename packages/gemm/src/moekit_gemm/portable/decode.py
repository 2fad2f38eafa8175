"""Both products of a layer for a few tokens, straight from their ids, since a sort would cost more than it saves.

A tile has a row for every token, and those that did not choose its expert are masked, so the weights are read once.
A result's row is its slot. A token that names an expert twice has one row for both slots.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._launch import launch, start_next_kernel, wait_for_inputs
from .._replay import empty
from .._runtime import Target, cdiv, next_power_of_2
from ..gates import Gate
from .epilogues import finish
from .mainloop import matrix, multiply_rows, precision
from .tiles import decode_tiles


def decodes(w: Tensor, ids: Tensor) -> bool:
    """Whether this suits such weights and `ids` [T, K]. With more tokens, masked rows take longer than the weights."""
    return ids.shape[0] <= (64 if w.itemsize == 2 else 16) and ids.shape[1] <= 16 and w.numel() > 0


@triton.jit(do_not_specialize=["tokens", "experts"])
def _decode_kernel(
    x: tl.tuple,
    w: tl.tuple,
    out: tl.tuple,
    ids: tl.tensor,
    row_of_slot: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    inner: tl.tensor,
    width: tl.tensor,
    GATE: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    PRECISION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Programs go by expert. If there are fewer slots they go by slot, and only an expert's last slot does its work."""
    if GATE is not None:
        wait_for_inputs()
    # So the second product starts once all but the first are done, and can use `ids` and `row_of_slot` at once.
    start_next_kernel()
    WIDTH: tl.constexpr = N if GATE is None else N // 2
    across, by_slot = tl.cdiv(width, WIDTH), tokens * TOP_K < experts
    own, first = tl.program_id(0) // across, tl.program_id(0) % across * WIDTH
    token, choice = tl.arange(0, M), tl.arange(0, CHOICES)[None, :]
    slots, present = token[:, None] * TOP_K + choice, (token[:, None] < tokens) & (choice < TOP_K)
    expert, chosen = tl.load(ids + own, by_slot, other=own), tl.load(ids + slots, present, other=-1)
    routed = (chosen >= 0) & (chosen < experts)
    mine = routed & (chosen == expert)
    row = tl.max(tl.where(mine, slots, -1), 1)
    works = tl.where(by_slot, tl.max(row) == own, tl.max(row) >= 0)
    if GATE is None:
        if first == 0:
            tl.store(row_of_slot + slots, tl.where(mine, row[:, None], -1), present & (mine | ~routed))
        wait_for_inputs()
    if works:
        source = row if GATE is None else tl.where(row >= 0, token, -1)
        total = multiply_rows(x, source, w, expert, first, width, inner, inner, WIDTH, N, DEPTH, PRECISION)
        finish(total, out, None, row, row >= 0, first, width, GATE)


def run(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, gate: Gate, card: Target) -> tuple[Tensor, Tensor]:
    row_of_slot = empty(ids, *ids.shape, dtype=torch.int32)  # before any buffer of the first product is freed
    return _multiply(_multiply(x, gate_up, ids, None, gate, card), down, ids, row_of_slot, None, card), row_of_slot


def _multiply(x: Tensor, w: Tensor, ids: Tensor, row_of_slot: Tensor | None, gate: Gate | None, card: Target) -> Tensor:
    (experts, inner, columns), (T, K), parts = w.shape, ids.shape, 2 if gate else 1
    out = empty(x, T * K, columns // parts)
    tiles = decode_tiles(w, ids, gate is not None, card)
    launch(
        _decode_kernel,
        min(T * K, experts) * cdiv(columns, tiles.N),
        x.device,
        *map(matrix, (x, w, out)),
        *(ids, row_of_slot, T, experts, inner, columns // parts),
        GATE=gate and gate.kernel,
        TOP_K=K,
        CHOICES=next_power_of_2(K),
        PRECISION=precision(x),
        **tiles._asdict(),
    )
    return out
