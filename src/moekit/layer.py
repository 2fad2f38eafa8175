"""The experts layer: its checks, the choice of a path, and autograd.

The layer is two autograd nodes, so that `h` is freed before the gradients of `x` and `gate_up` are made.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moekit import reference, steps
from moekit._replay import replayed
from moekit._runtime import FLOATS, INDICES, check, has_kernels, needs_grad
from moekit_gemm import gates, products
from moekit_gemm.gates import Gate
from moekit_reduce import reduce_fused
from moekit_routing import MAX_EXPERTS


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
    if not needs_grad(x, gate_up, down, weights) or not has_kernels(x):
        return _infer(x, gate_up, down, ids, weights, gate)
    _check(x, gate_up, down, ids, weights)
    if x.ndim == 2:
        return _train(x, gate_up, down, ids, weights, gates.named(gate))
    rows, ids, weights = _by_token(x, ids, weights)
    return _train(rows, gate_up, down, ids, weights, gates.named(gate)).view(x.shape)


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


def _by_token(x: Tensor, *others: Tensor) -> list[Tensor]:
    return [t if t.ndim == 2 else t.reshape(x.shape[:-1].numel(), t.shape[-1]) for t in (x, *others)]


@replayed
def _infer(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gate: str) -> Tensor:
    _check(x, gate_up, down, ids, weights)
    activation = gates.named(gate)
    if not has_kernels(x):
        return reference.experts(x, gate_up, down, ids, weights, gate=gate)
    rows, ids, weights = _by_token(x, ids, weights)
    if products.decodes(down, ids):
        y, row_of_slot = products.decode(rows, gate_up.mT, down.mT, ids, activation)
        out = reduce_fused(y, weights.detach(), row_of_slot)
    else:
        out = steps.forward(rows, gate_up, down, ids, weights, activation, False).out
    return out if x.ndim == 2 else out.view(x.shape)


def _train(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gate: Gate) -> Tensor:
    """Runs the forward pass, and then attaches its results to the graph."""
    wanted = x.requires_grad, gate_up.requires_grad, down.requires_grad, weights.requires_grad
    keep = wanted[0] or wanted[1] or wanted[3]
    if keep and x.is_cuda:
        steps.compile_together(x, gate_up, down, ids, weights, gate, wanted)
    done = steps.forward(x, gate_up, down, ids, weights, gate, keep)
    h = _Up.apply(x, gate_up, done) if any(wanted[:2]) else done.h
    return _Down.apply(h, down, weights, done, gate)


class _Up(torch.autograd.Function):
    """`h`, the gate's input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, done: steps.Forward) -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, gate_up, *done.rows)
        return done.h

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dh: Tensor) -> Any:
        x, gate_up, *rows = ctx.saved_tensors
        return *steps.up_backward(dh, x, gate_up, steps.Rows(*rows), ctx.needs_input_grad[:2]), None


class _Down(torch.autograd.Function):
    """The gate, `down` and the weighted sum, as a function of `h`. Without `h`, only `down` can get a gradient."""

    @staticmethod
    def forward(ctx: Any, h: Tensor | None, down: Tensor, weights: Tensor, done: steps.Forward, gate: Gate) -> Tensor:
        ctx.save_for_backward(h, done.a if h is None else None, down, weights, *done.rows)
        ctx.gate = gate
        return done.out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        h, a, down, weights, *rows = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        return *steps.down_backward(dy, h, a, down, weights, steps.Rows(*rows), ctx.gate, wanted), None, None
