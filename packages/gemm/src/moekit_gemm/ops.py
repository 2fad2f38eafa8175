"""`grouped_mm` and `grouped_weight_grad`: checked, and differentiable through each other."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import products, reference
from ._autograd import autocast, needs_grad
from ._checks import FLOATS, INDICES, check
from ._replay import empty, replayed
from ._trace import traceable
from .gates import Gate, as_gate
from .gather import Gather

MAX_ROWS = 2**31 - 2**10  # the kernels number rows in 32 bits, and a tile reaches past the last


def grouped_mm(
    x: Tensor, w: Tensor, offsets: Tensor, *, gather: Tensor | None = None, gate: str | Gate | None = None
) -> Tensor:
    """Multiply rows `offsets[e]` to `offsets[e + 1]` of `x` [R, in] by `w[e]`, for `w` [E, in, out]. Returns [R, out].

    `offsets` [E + 1] ascends and stays on the device. Rows outside every group give zeros. Sums are made in fp32 and
    rounded once. Any strides will do, so weights stored as [E, out, in] are passed as `w.mT`. Autocast applies.

    With `gather` [R], row r is `x[gather[r]]`, or zeros if `x` has no such row. With a `gate`, a `Gate` or the name
    of one, the result is that function of the product: for "swiglu", `silu(first half) * second half` [R, out / 2].
    """
    x, w = autocast(x, w)
    if gate is None:
        return multiply(x, w, offsets, gather)
    gate = as_gate(gate)
    check("w", w, ("E", "in", "out"))
    if w.shape[2] % gate.parts:
        raise ValueError(f"w must have an even number of columns for a gate, got {list(w.shape)}")
    if needs_grad(x, w) and (gate.parts == 1 or is_compiling()):  # no `h` is kept; its gradient cannot be traced
        return gate(multiply(x, w, offsets, gather).float()).to(x.dtype)
    return multiply(x, w, offsets, gather, gate)


def grouped_weight_grad(x: Tensor, dy: Tensor, offsets: Tensor, *, gather: Tensor | None = None) -> Tensor:
    """`x[rows].T @ dy[rows]` for each group's rows, as [E, in, out]: the gradient of `grouped_mm` in `w`.

    `dy` is [R, out], and the other arguments are as for `grouped_mm`. A group with no rows gives zeros.
    """
    x, dy = autocast(x, dy)
    return _weight_grad(x, dy, offsets, gather, transposed=False)


def multiply(x: Tensor, w: Tensor, offsets: Tensor, gather: Tensor | None = None, gate: Gate | None = None) -> Tensor:
    """`grouped_mm` without autocast."""
    if needs_grad(x, w):
        return _GroupedMM.apply(x, w, offsets, gather, gate)
    return _multiply(x, w, offsets, gather, gate, False)[0]


def check_rows(x: Tensor, offsets: Tensor, gather: Tensor | None) -> None:
    check("x", x, ("rows", "in"), FLOATS)
    check("offsets", offsets, ("E + 1",), INDICES, x.device)
    if offsets.shape[0] < 2:
        raise ValueError(f"offsets must have E + 1 entries for at least one expert, got {offsets.shape[0]}")
    if gather is not None:
        check("gather", gather, ("rows",), INDICES, x.device)
    if (rows := max(x.shape[0], 0 if gather is None else gather.shape[0])) > MAX_ROWS:
        raise ValueError(f"x and gather may have at most {MAX_ROWS} rows, got {rows}")


def _fake_multiply(x: Tensor, w: Tensor, _: Tensor, gather: Tensor | None, gate: Gate | None, __: bool) -> Any:
    return x.new_empty((x if gather is None else gather).shape[0], w.shape[2] // (gate.parts if gate else 1)), None


@traceable(_fake_multiply)
@replayed
def _multiply(
    x: Tensor, w: Tensor, offsets: Tensor, gather: Tensor | None, gate: Gate | None, keep: bool
) -> tuple[Tensor, Tensor | None]:
    check_rows(x, offsets, gather)
    check("w", w, ("E", x.shape[1], "out"), [x.dtype], x.device)
    if offsets.shape[0] != w.shape[0] + 1:
        raise ValueError(f"offsets must have E + 1 = {w.shape[0] + 1} entries, got {offsets.shape[0]}")
    operands = x, w, offsets.contiguous(), _gather(gather)
    if gate is None:
        return products.multiply(*operands, zero_spare_rows=True), None
    return products.multiply_and_gate(*operands, gate, keep, zero_spare_rows=True)


def _weight_grad(x: Tensor, dy: Tensor, offsets: Tensor, gather: Tensor | None, transposed: bool) -> Tensor:
    run = _WeightGrad.apply if needs_grad(x, dy) else _multiply_over_rows
    return run(x, dy, offsets, gather, transposed)


def _new_weights(x: Tensor, dy: Tensor, offsets: Tensor, _: Tensor | None, transposed: bool) -> Tensor:
    experts, inner, outer = offsets.shape[0] - 1, x.shape[1], dy.shape[1]
    return empty(x, experts, outer, inner).mT if transposed else empty(x, experts, inner, outer)


@traceable(_new_weights)
@replayed
def _multiply_over_rows(x: Tensor, dy: Tensor, offsets: Tensor, gather: Tensor | None, transposed: bool) -> Tensor:
    check_rows(x, offsets, gather)
    check("dy", dy, ((x if gather is None else gather).shape[0], "out"), [x.dtype], x.device)
    out = _new_weights(x, dy, offsets, gather, transposed)
    return products.weight_gradient(x, dy, offsets.contiguous(), _gather(gather), out)


def _input_grad(dy: Tensor, w: Tensor, offsets: Tensor, gather: Tensor | None, count: int) -> Tensor:
    rows = multiply(dy, w.mT, offsets)
    if gather is None:
        return rows
    # An embedding's backward sums the rows that share an index, in fp32 and in a fixed order.
    sums = torch.ops.aten.embedding_dense_backward(
        rows.float(), reference.inside_or_past(gather, count), count + 1, count, False
    )
    return sums[:count].to(dy.dtype)


def _gather(gather: Tensor | None) -> Gather | None:
    return None if gather is None else Gather(gather.contiguous())


class _GroupedMM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, offsets: Tensor, gather: Tensor | None, gate: Gate | None) -> Tensor:
        result, h = _multiply(x, w, offsets, gather, gate, True)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] or gate else None, w, offsets, gather, h)
        ctx.count, ctx.gate = x.shape[0], gate
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, w, offsets, gather, h = ctx.saved_tensors
        if h is not None:
            again = torch.is_grad_enabled()  # a second derivative must know where `h` came from
            h = multiply(x, w, offsets, gather) if again else h.detach().requires_grad_()
            with torch.enable_grad():
                (dy,) = torch.autograd.grad(ctx.gate(h.float()), h, dy.float(), create_graph=again)
        dx = _input_grad(dy, w, offsets, gather, ctx.count) if ctx.needs_input_grad[0] else None
        dw = _weight_grad(x, dy, offsets, gather, transposed=w.stride(1) == 1) if ctx.needs_input_grad[1] else None
        return dx, dw, None, None, None


class _WeightGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dy: Tensor, offsets: Tensor, gather: Tensor | None, transposed: bool) -> Tensor:
        result = _multiply_over_rows(x, dy, offsets, gather, transposed)
        ctx.save_for_backward(x, dy, offsets, gather)
        return result

    @staticmethod
    def backward(ctx: Any, w: Tensor) -> Any:
        x, dy, offsets, gather = ctx.saved_tensors
        dx = _input_grad(dy, w, offsets, gather, x.shape[0]) if ctx.needs_input_grad[0] else None
        ddy = multiply(x, w, offsets, gather) if ctx.needs_input_grad[1] else None
        return dx, ddy, None, None, None
