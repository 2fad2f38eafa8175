"""The launches of the layer's forward and backward passes, on checked arguments and outside autograd.

No permuted copy of `x` or of the output's gradient is ever written, and backward needs only `h`, the gate's input.
"""

from typing import Any, NamedTuple

from torch import Tensor

from moekit._launch import rehearse
from moekit._replay import empty_like, replayed
from moekit_gemm import products
from moekit_gemm.gates import Gate
from moekit_gemm.gather import Gather
from moekit_reduce import reduce_fused
from moekit_routing import plan


class Rows(NamedTuple):
    """What the passes use of the plan."""

    offsets: Tensor
    slot_of_row: Tensor
    row_of_slot: Tensor

    @property
    def tokens(self) -> Gather:
        return Gather(self.slot_of_row, max(self.row_of_slot.shape[1], 1))


class Forward(NamedTuple):
    out: Tensor
    a: Tensor
    h: Tensor | None
    rows: Rows


@replayed
def forward(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gate: Gate, keep: bool) -> Forward:
    """`h` is written only if `keep`."""
    rows = Rows(*plan(ids, down.shape[0])[1:])
    a, h = products.multiply_and_gate(x, gate_up.mT, rows.offsets, rows.tokens, gate, keep)
    y = products.multiply(a, down.mT, rows.offsets)
    return Forward(reduce_fused(y, weights.detach(), rows.row_of_slot), a, h, rows)


def down_backward(
    dy: Tensor,
    h: Tensor | None,
    a: Any,
    down: Tensor,
    weights: Tensor,
    rows: Rows,
    gate: Gate,
    wanted: tuple[bool, bool, bool],
) -> tuple[Any, ...]:
    """The gradients that are `wanted` of `h`, `down` and `weights`. Without `h`, that of `down` follows from `a`."""
    if h is None:
        weighted = (a * weights.flatten()[rows.slot_of_row, None].float()).to(a.dtype)
        return None, products.weight_gradient(dy, weighted, rows.offsets, rows.tokens, empty_like(down)), None
    dh, ddown, shares = _through_gate(dy.contiguous(), h, down, weights.contiguous(), rows, gate, wanted)
    return dh, ddown, None if shares is None else shares.sum(0)


@replayed
def _through_gate(
    dy: Tensor, h: Tensor, down: Tensor, weights: Tensor, rows: Rows, gate: Gate, wanted: tuple[bool, bool, bool]
) -> tuple[Any, ...]:
    dh, weighted, shares = products.gate_gradient(dy, down, rows.offsets, rows.tokens, gate, h, weights, wanted)
    ddown = (
        None
        if weighted is None
        else products.weight_gradient(dy, weighted, rows.offsets, rows.tokens, empty_like(down))
    )
    return dh, ddown, None if shares is None else shares[:, : weights.numel()].unflatten(1, weights.shape)


def up_backward(dh: Tensor, x: Tensor, gate_up: Tensor, rows: Rows, wanted: tuple[bool, bool]) -> tuple[Any, ...]:
    """The gradients that are `wanted` of `x` and `gate_up`. One recipe for both would hold both's memory at once."""
    dx = _x_gradient(dh, gate_up, rows.offsets, rows.row_of_slot) if wanted[0] else None
    return dx, _gate_up_gradient(dh, x, gate_up, rows) if wanted[1] else None


@replayed
def _x_gradient(dh: Tensor, gate_up: Tensor, offsets: Tensor, row_of_slot: Tensor) -> Tensor:
    return reduce_fused(products.multiply(dh, gate_up, offsets), None, row_of_slot)


@replayed
def _gate_up_gradient(dh: Tensor, x: Tensor, gate_up: Tensor, rows: Rows) -> Tensor:
    dgate_up = empty_like(gate_up)
    products.weight_gradient(x, dh, rows.offsets, rows.tokens, dgate_up.mT)
    return dgate_up


_rehearsed: set[tuple[Any, ...]] = set()


def compile_together(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate: Gate,
    wanted: tuple[bool, bool, bool, bool],
) -> None:
    """Before the first step of a kind, compile all its kernels at once. In turn, they could take a minute."""
    kind = x.dtype, x.shape[0].bit_length(), ids.shape[1], down.shape, down.stride(), gate, wanted
    if kind in _rehearsed:
        return

    def step() -> None:
        out, _, h, rows = forward(x, gate_up, down, ids, weights, gate, True)
        dh = down_backward(out, h, None, down, weights, rows, gate, (any(wanted[:2]), *wanted[2:]))[0]
        del out, _, h
        up_backward(dh, x, gate_up, rows, wanted[:2])

    rehearse(x.device, step)
    _rehearsed.add(kind)
