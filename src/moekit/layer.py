"""The experts layer: its checks, the choice of a path, and autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moekit import reference, steps
from moekit._replay import replayed
from moekit._runtime import FLOATS, INDICES, check, has_kernels, needs_grad
from moekit_gemm import gates, products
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
    if x.ndim == 2:
        return _Experts.apply(x, gate_up, down, weights, ids, gate)
    _check(x, gate_up, down, ids, weights)
    rows, ids, weights = _by_token(x, ids, weights)
    return _Experts.apply(rows, gate_up, down, weights, ids, gate).view(x.shape)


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
        out = reduce_fused(y, weights, row_of_slot)
    else:
        out = steps.forward(rows, gate_up, down, ids, weights, activation, steps.Wanted())[0]
    return out if x.ndim == 2 else out.view(x.shape)


@replayed
def _train(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, gate: str, *wanted: bool
) -> tuple[Tensor, tuple[Any, ...]]:
    _check(x, gate_up, down, ids, weights)
    arguments = x, gate_up, down, ids, weights, gates.named(gate), steps.Wanted(*wanted)
    steps.compile_together(*arguments)
    return steps.forward(*arguments)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, gate: str) -> Tensor:
        out, kept = _train(x, gate_up, down, ids, weights, gate, *ctx.needs_input_grad[:4])
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, gate_up, down, weights, *kept)
        ctx.gate = gate
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        saved = list(ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, `saved` now holds the last reference to `h`
        return *steps.backward(dy, saved, gates.named(ctx.gate), steps.Wanted(*ctx.needs_input_grad[:4])), None, None
