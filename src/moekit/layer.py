"""The experts layer: the four packages, joined.

No permuted copy of `x` or of the output's gradient is ever written, and backward keeps only `h`, the gate's input.
The layer is two autograd nodes, so that `h` is freed before the gradients of `x` and `gate_up` are made.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moekit import reference
from moekit._replay import replayed
from moekit._runtime import FLOATS, INDICES, check, has_kernels, needs_grad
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
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, gate_up, down = (t.to(dtype) if getattr(t, "dtype", None) in FLOATS else t for t in (x, gate_up, down))
    _check(x, gate_up, down, ids, weights)
    activation = gates.named(gate)
    if not has_kernels(x):
        return reference.experts(x, gate_up, down, ids, weights, gate=gate)
    if x.ndim == 2:
        return _experts(x, gate_up, down, ids, weights, activation)
    rows, ids, weights = (t.reshape(x.shape[:-1].numel(), t.shape[-1]) for t in (x, ids, weights))
    return _experts(rows, gate_up, down, ids, weights, activation).view(x.shape)


@replayed
def _check(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> None:
    check("down", down, ("E", "H", "I"), [x.dtype], x.device)
    E, H, I = down.shape
    if not 1 <= E <= MAX_EXPERTS:
        raise ValueError(f"down must hold from 1 to {MAX_EXPERTS} experts, got {list(down.shape)}")
    check("x", x, (*x.shape[:-1], H))
    check("gate_up", gate_up, (E, 2 * I, H), [x.dtype], x.device)
    check("ids", ids, (*x.shape[:-1], "K"), INDICES, x.device)
    check("weights", weights, ids.shape, FLOATS, x.device)


def _experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gate: Gate) -> Tensor:
    trains = needs_grad(x, gate_up, down, weights)
    if products.decodes(ids) and not trains:
        y, row_of_slot = products.decode(x, gate_up, down, ids, gate)
        return reduce_fused(y, weights, row_of_slot)
    rows = plan(ids, down.shape[0])
    if trains and needs_grad(x, gate_up, weights):
        if x.is_cuda:
            _compile_step(x, gate_up, down, weights, rows, gate)
        a, h = _Up.apply(x, gate_up, rows, gate)
    else:
        a, h = _up(x, gate_up, rows, gate, keep=False)
    return _Down.apply(h, down, weights, a, rows, gate) if trains else _down(a, down, weights, rows)


_rehearsed: set[tuple[Any, ...]] = set()


def _compile_step(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, rows: Plan, gate: Gate) -> None:
    """Before the first step of a kind, compile all its products at once. In turn, they would take a minute."""
    first = x.requires_grad, gate_up.requires_grad
    second = any(first), down.requires_grad, weights.requires_grad
    kind = x.dtype, x.shape[0].bit_length(), weights.shape[1], down.shape, down.stride(), gate, first, second
    if kind not in _rehearsed:
        with torch.no_grad(), products.rehearsal():
            a, h = _up(x, gate_up, rows, gate, keep=True)
            dh = _down_backward(_down(a, down, weights, rows), h, None, down, weights, rows, gate, second)[0]
            del a, h
            _up_backward(dh, x, gate_up, rows, first)
        _rehearsed.add(kind)


def _tokens(rows: Plan) -> Gather:
    return Gather(rows.slot_of_row, max(rows.row_of_slot.shape[1], 1))


def _up(x: Tensor, gate_up: Tensor, rows: Plan, gate: Gate, keep: bool) -> tuple[Tensor, Tensor | None]:
    return products.multiply_and_gate(x, gate_up.mT, rows.offsets, _tokens(rows), gate, keep)


def _down(a: Tensor, down: Tensor, weights: Tensor, rows: Plan) -> Tensor:
    return reduce_fused(products.multiply(a, down.mT, rows.offsets), weights, rows.row_of_slot)


def _down_backward(
    dy: Tensor,
    h: Tensor | None,
    a: Any,
    down: Tensor,
    weights: Tensor,
    rows: Plan,
    gate: Gate,
    wanted: tuple[bool, bool, bool],
) -> tuple[Any, ...]:
    """The gradients that are `wanted` of `h`, `down` and `weights`. Without `h`, that of `down` follows from `a`."""
    flat, dy, tokens = weights.contiguous().view(-1), dy.contiguous(), _tokens(rows)
    dh = ddown = shares = None
    if h is None:
        weighted = (a * flat[rows.slot_of_row, None].float()).to(a.dtype)
    else:
        dh, weighted, shares = products.gate_gradient(dy, down, rows.offsets, tokens, gate, h, flat, wanted)
    if weighted is not None:
        ddown = products.weight_gradient(dy, weighted, rows.offsets, tokens, torch.empty_like(down))
    return dh, ddown, None if shares is None else shares.sum(0)[: len(flat)].view_as(weights)


def _up_backward(dh: Tensor, x: Tensor, gate_up: Tensor, rows: Plan, wanted: tuple[bool, bool]) -> tuple[Any, ...]:
    """The gradients that are `wanted` of `x` and `gate_up`."""
    dx = dgate_up = None
    if wanted[0]:
        dx = reduce_fused(products.multiply(dh, gate_up, rows.offsets), None, rows.row_of_slot)
    if wanted[1]:
        dgate_up = torch.empty_like(gate_up)
        products.weight_gradient(x, dh, rows.offsets, _tokens(rows), dgate_up.mT)
    return dx, dgate_up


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
        x, gate_up, *rows = ctx.saved_tensors
        return *_up_backward(dh, x, gate_up, Plan(*rows), ctx.needs_input_grad[:2]), None, None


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
        h, a, down, weights, *rows = ctx.saved_tensors
        return (
            *_down_backward(dy, h, a, down, weights, Plan(*rows), ctx.gate, ctx.needs_input_grad[:3]),
            None,
            None,
            None,
        )
