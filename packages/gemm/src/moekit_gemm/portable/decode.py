"""Both products of a layer for a few tokens, straight from their ids, since a sort would cost more than it saves.

A tile has a row for every token, and those that did not choose its expert are masked, so the weights are read once.
A result's row is its slot. A token that names an expert twice has one row for both slots.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._launch import launch, launches_overlap, start_next_kernel, wait_for_inputs
from .._replay import empty
from .._runtime import Target, cdiv, next_power_of_2
from ..gates import Gate, count_parts
from .epilogues import finish
from .mainloop import expert_weights, matrix, multiply_rows, precision
from .tiles import decode_tiles

_GAP_BYTES = 6 * 2**20  # what memory delivers in the 2 µs between two kernels


@triton.jit(do_not_specialize=["lines", "tokens", "experts"])
def _decode_kernel(
    x: tl.tuple,
    w: tl.tuple,
    out: tl.tuple,
    ids: tl.tensor,
    row_of_slot: tl.tensor,
    ahead: tl.tuple,
    lines: tl.tensor,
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
    WIDTH: tl.constexpr = N if GATE is None else N // count_parts(GATE.activation)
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
        total = tl.zeros([M, N], tl.float32)
        total = multiply_rows(total, x, source, w, expert, first, width, inner, works, WIDTH, GATE, DEPTH, PRECISION)
        if GATE is not None and launches_overlap():
            _prefetch(ahead.data + expert.to(tl.int64) * ahead.strides[0], lines // across, first // WIDTH)
        finish(total, out, None, row, row >= 0, first, width, GATE)


@triton.jit
def _prefetch(data: tl.tensor, lines: tl.tensor, part: tl.tensor) -> None:
    """Start bringing the `part`th run of so many lines of 128 bytes into L2."""
    for first in range(0, lines, 64):
        line = part * lines + tl.minimum(first + tl.arange(0, 64), lines - 1)
        address = data.to(tl.int64) + 128 * line
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [address], tl.int32, False, 1)


def run(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, gate: Gate, biases: tuple[Tensor | None, ...], card: Target
) -> tuple[Tensor, Tensor]:
    (T, K), (experts, I, H) = ids.shape, down.shape
    a, y, row_of_slot = empty(x, T * K, I), empty(x, T * K, H), empty(ids, T, K, dtype=torch.int32)
    # For one token the gap between the products counts, so the first fills it by starting on the second's weights.
    dense = down.is_contiguous() or down.mT.is_contiguous()
    lines = min(_GAP_BYTES // max(K, 1), I * H * down.itemsize) // 128 if T == 1 and dense else 0
    for rows, w, bias, out, activation in (x, gate_up, biases[0], a, gate), (a, down, biases[1], y, None):
        tiles = decode_tiles(rows, w, ids, activation is not None, card)
        launch(
            _decode_kernel,
            min(T * K, experts) * cdiv(w.shape[2], tiles.N),
            x.device,
            *(matrix(rows), expert_weights(w, bias), matrix(out)),
            *(ids, row_of_slot, matrix(down), lines, T, experts, w.shape[1], out.shape[1]),
            GATE=activation,
            TOP_K=K,
            CHOICES=next_power_of_2(K),
            PRECISION=precision(x),
            **tiles._asdict(),
        )
    return y, row_of_slot
