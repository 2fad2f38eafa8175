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


class Wanted(NamedTuple):
    """Which gradients to compute. By default, none."""

    x: bool = False
    gate_up: bool = False
    down: bool = False
    weights: bool = False

    @property
    def needs_h(self) -> bool:
        """The gradient of `down` alone follows from the activation, which is half the size."""
        return self.x or self.gate_up or self.weights


def forward(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gate: Gate, wanted: Wanted
) -> tuple[Tensor, tuple[Any, ...]]:
    """The output, and what `backward` needs beside `x`, `gate_up`, `down` and `weights`."""
    rows = Rows(*plan(ids, down.shape[0])[1:])
    a, h = products.multiply_and_gate(x, gate_up.mT, rows.offsets, rows.tokens, gate, wanted.needs_h)
    y = products.multiply(a, down.mT, rows.offsets)
    return reduce_fused(y, weights, rows.row_of_slot), (a if h is None else None, h, *rows)


def backward(dy: Tensor, saved: list[Any], gate: Gate, wanted: Wanted) -> tuple[Tensor | None, ...]:
    """The gradients that are `wanted`. `saved` is emptied, so that `h` is freed as soon as it has served.

    There is a recipe for each part, since one for all would hold all their memory at once.
    """
    x, gate_up, down, weights, a, h, *plan_ = saved
    rows, dy, weights = Rows(*plan_), dy.contiguous(), weights.contiguous()
    saved.clear()
    if h is None:
        weighted = (a * weights.view(-1)[rows.slot_of_row, None].float()).to(a.dtype)
        return None, None, _down_gradient(dy, weighted, down, rows), None
    dh, ddown, dweights = _through_gate(dy, h, down, weights, rows, gate, wanted)
    del h
    dx = _x_gradient(dh, gate_up, rows.offsets, rows.row_of_slot) if wanted.x else None
    return dx, _gate_up_gradient(dh, x, gate_up, rows) if wanted.gate_up else None, ddown, dweights


def _down_gradient(dy: Tensor, weighted: Tensor, down: Tensor, rows: Rows) -> Tensor:
    return products.weight_gradient(dy, weighted, rows.offsets, rows.tokens, empty_like(down))


@replayed
def _through_gate(
    dy: Tensor, h: Tensor, down: Tensor, weights: Tensor, rows: Rows, gate: Gate, wanted: Wanted
) -> tuple[Any, ...]:
    parts = wanted.x or wanted.gate_up, wanted.down, wanted.weights
    dh, weighted, dweights = products.gate_gradient(dy, down, rows.offsets, rows.tokens, gate, h, weights, parts)
    return dh, None if weighted is None else _down_gradient(dy, weighted, down, rows), dweights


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
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gate: Gate, wanted: Wanted
) -> None:
    """Before the first step of a kind, compile all its kernels at once. In turn, they could take a minute."""

    def step() -> None:
        out, kept = forward(x, gate_up, down, ids, weights, gate, wanted)
        saved = [x, gate_up, down, weights, *kept]
        del kept
        backward(out, saved, gate, wanted)

    kind = x.dtype, x.shape[0].bit_length(), ids.shape[1], down.shape, down.stride(), gate, wanted
    if x.is_cuda and wanted.needs_h and kind not in _rehearsed:
        rehearse(x.device, step)
        _rehearsed.add(kind)
