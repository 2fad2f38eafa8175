"""The experts layer: the four packages, joined.

No permuted copy of `x` or of the output's gradient is ever written, and backward keeps only `h`, the gate's input.
The layer is two autograd nodes, so that `h` is freed before the gradients of `x` and `gate_up` are made.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moekit import reference
from moekit._runtime import FLOATS, INDICES, check, needs_grad, target
from moekit_gemm import gates, products
from moekit_gemm.gates import Gate
from moekit_gemm.gather import Gather
from moekit_reduce import reduce_fused
from moekit_routing import MAX_EXPERTS, Plan, plan


def experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, *, gate: str = "swiglu") -> Tensor:
    """Send each token through the experts that it chose, and add their outputs with its weights.

    `x` is [..., H], `gate_up` [E, 2I, H] with the gate half first, and `down` [E, H, I], all of one dtype; under
    autocast, they are cast to it. `ids` and `weights` are [..., K], and `weights` may have any float dtype. Any
    strides will do. A slot whose id is outside [0, E) adds nothing and gets no gradient.

    Returns [..., H]. Sums are made in fp32 and in a fixed order, and nothing is read back from the device.
    """
    check("x", x, dtypes=FLOATS)
    check("gate_up", gate_up, ("E", "2I", "H"), FLOATS, x.device)
    check("down", down, ("E", "H", "I"), FLOATS, x.device)
    card = target(x.device)
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, gate_up, down = x.to(dtype), gate_up.to(dtype), down.to(dtype)
    _check_agreement(x, gate_up, down, ids, weights)
    activation = gates.named(gate)
    if card.family == "reference":
        return reference.experts(x, gate_up, down, ids, weights, gate=gate)
    if x.ndim == 2:
        return _experts(x, gate_up, down, ids, weights, activation)
    rows, ids, weights = (t.reshape(x.shape[:-1].numel(), t.shape[-1]) for t in (x, ids, weights))
    return _experts(rows, gate_up, down, ids, weights, activation).view(x.shape)


def _check_agreement(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> None:
    E, H, I = down.shape
    if not 1 <= E <= MAX_EXPERTS:
        raise ValueError(f"down must hold from 1 to {MAX_EXPERTS} experts, got {list(down.shape)}")
    check("x", x, (*x.shape[:-1], H))
    check("gate_up", gate_up, (E, 2 * I, H), [x.dtype])
    check("down", down, dtypes=[x.dtype])
    check("ids", ids, (*x.shape[:-1], "K"), INDICES, x.device)
    check("weights", weights, ids.shape, FLOATS, x.device)


def _experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gate: Gate) -> Tensor:
    if products.decodes(ids) and not needs_grad(x, gate_up, down, weights):
        y, row_of_slot = products.decode(x, gate_up.mT, down.mT, ids, gate)
        return reduce_fused(y, weights, row_of_slot)
    rows = plan(ids, down.shape[0])
    if needs_grad(x, gate_up, weights):
        a, h = _Up.apply(x, gate_up, rows, gate)
    else:
        a, h = _up(x, gate_up, rows, gate, keep=False)
    if h is not None or needs_grad(down):
        return _Down.apply(h, down, weights, a, rows, gate)
    return _down(a, down, weights, rows)


def _up(x: Tensor, gate_up: Tensor, rows: Plan, gate: Gate, keep: bool) -> tuple[Tensor, Tensor | None]:
    return products.multiply_and_gate(x, gate_up.mT, rows.offsets, _tokens(rows), gate, keep)


def _down(a: Tensor, down: Tensor, weights: Tensor, rows: Plan) -> Tensor:
    return reduce_fused(products.multiply(a, down.mT, rows.offsets), weights, rows.row_of_slot)


def _tokens(rows: Plan) -> Gather:
    return Gather(rows.slot_of_row, max(rows.row_of_slot.shape[1], 1))


class _Up(torch.autograd.Function):
    """Returns `a = gate(h)` and `h`. The gradient comes back through `h` alone, since `_Down` passes the gate."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, rows: Plan, gate: Gate) -> Any:
        a, h = _up(x, gate_up, rows, gate, keep=True)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, gate_up, *rows)
        ctx.mark_non_differentiable(a)
        ctx.set_materialize_grads(False)
        return a, h

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: None, dh: Tensor) -> Any:
        x, gate_up, *saved = ctx.saved_tensors
        rows, dx, dgate_up = Plan(*saved), None, None
        if ctx.needs_input_grad[0]:
            dx = reduce_fused(products.multiply(dh, gate_up, rows.offsets), None, rows.row_of_slot)
        if ctx.needs_input_grad[1]:
            dgate_up = torch.empty_like(gate_up)
            products.weight_gradient(x, dh, rows.offsets, _tokens(rows), dgate_up.mT)
        return dx, dgate_up, None, None


class _Down(torch.autograd.Function):
    """The gate, `down` and the weighted sum, as a function of `h`. Without `h`, only `down` can get a gradient."""

    @staticmethod
    def forward(ctx: Any, h: Tensor | None, down: Tensor, weights: Tensor, a: Tensor, rows: Plan, gate: Gate) -> Tensor:
        ctx.save_for_backward(h, a if h is None else None, down, weights, *rows)
        ctx.gate = gate
        return _down(a, down, weights, rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        h, a, down, weights, *saved = ctx.saved_tensors
        rows, flat, dy = Plan(*saved), weights.contiguous().view(-1), dy.contiguous()
        tokens, dh, ddown, dweights = _tokens(rows), None, None, None
        if h is None:
            weighted = (a * flat[rows.slot_of_row, None].float()).to(a.dtype)
        else:
            wanted = ctx.needs_input_grad[:3]
            dh, weighted, dweights = products.gate_gradient(dy, down, rows.offsets, tokens, ctx.gate, h, flat, wanted)
        if weighted is not None:
            ddown = products.weight_gradient(dy, weighted, rows.offsets, tokens, torch.empty_like(down))
        return dh, ddown, None if dweights is None else dweights[: len(flat)].view_as(weights), None, None, None
