"""The launches of the layer's backward pass, which writes no permuted copy of `x` or `dy`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from moekit._replay import empty, empty_like, replayed
from moekit._trace import traceable
from moekit.projection import Projection
from moekit.records import Rows, Wanted, unpack
from moekit_gemm import products
from moekit_gemm.gates import Gate
from moekit_gemm.gather import Gather
from moekit_gemm.job import Terms
from moekit_reduce import reduce_fused

_COLUMNS = 16  # A bias is a weight whose input is constant. The kernels take that many copies of it faster than one.


def backward(dy: Tensor, saved: list[Any], gate: Gate, wanted: Wanted) -> tuple[Tensor | None, ...]:
    """The gradients of `x`, the weights and both projections. `h` is freed once it has served.

    There is a recipe for each part, since one for all would hold all their memory at once. A recipe cannot repeat
    PyTorch's operators, so those are here.
    """
    x, weights, (h, early, late), rows, first, second = unpack(saved)
    dy, count = dy.contiguous(), h.shape[0]
    weights = dy.new_ones(count) if weights is None else weights.contiguous()

    # A slot's weight goes on the narrower operand of each of the second projection's gradients: its input.
    column = None
    if wanted.second.bias or wanted.second.b or not wanted.needs_h:
        scale = (weights.view(-1) if rows.slot_of_row is None else _take(weights, rows.slot_of_row))[:, None].float()
        column = scale.to(dy.dtype).repeat(1, _COLUMNS) if wanted.second.bias else None
        late = (late * scale).to(dy.dtype) if wanted.second.b else None
        h = (h * scale).to(dy.dtype) if wanted.needs_activation and not wanted.needs_h else h
    dh, dweights, by_bias, dsecond = _through_gate(dy, h, weights, late, column, rows, second, gate, wanted)
    del h
    if by_bias is not None:
        dweights = (dweights + _take(by_bias, rows.row_of_slot)).to(dweights.dtype)

    dx, narrow, dfirst = None, None, Projection(None)
    if wanted.x or wanted.first.a:
        dx, narrow = _x_gradient(dh, rows, first, wanted.x)
    if any(wanted.first):
        ones = dy.new_ones(count, _COLUMNS) if wanted.first.bias else None
        dfirst = _first_gradients(dh, x, narrow, early, ones, rows, first, wanted.first)
    return dx, dweights, *_one_bias(dfirst), *_one_bias(dsecond)


def _take(values: Tensor, index: Tensor) -> Tensor:
    """`values.flatten()[index]`, and zero for -1. In a rehearsal, `index` may hold anything."""
    return F.pad(values.flatten(), (0, 1))[index.clamp(-1, values.numel())]


def _one_bias(gradients: Projection) -> Projection:
    return gradients if gradients.bias is None else gradients._replace(bias=gradients.bias[..., 0])


def _fake_through_gate(dy: Tensor, h: Tensor, weights: Tensor, *rest: Any) -> tuple[Any, ...]:
    second, _, wanted = rest[-3:]
    dh, dweights = (
        t.new_empty(t.shape) if due else None for t, due in ((h, wanted.needs_dh), (weights, wanted.weights))
    )
    by_bias = dy.new_empty(h.shape[0], 1, dtype=torch.float32) if wanted.weights and second.bias is not None else None
    return dh, dweights, by_bias, _new_gradients(second, wanted.second)


@traceable(_fake_through_gate)
@replayed
def _through_gate(
    dy: Tensor,
    h: Tensor,
    weights: Tensor,
    late: Any,
    column: Any,
    rows: Rows,
    p: Projection,
    gate: Gate,
    wanted: Wanted,
) -> tuple[Any, ...]:
    """`dh`, the weights' gradient, what the bias adds to that in each row, and the second projection's gradients."""
    offsets, tokens, dh, dweights, by_bias = rows.offsets, rows.tokens, None, None, None
    weighted: Tensor | None = h  # as it is if no gradient passes through the gate
    needs_narrow = p.b is not None and (wanted.needs_h or wanted.second.a)
    narrow = products.multiply(dy, p.b, offsets, tokens) if needs_narrow else None
    if wanted.needs_h:
        due, terms = (wanted.needs_dh, wanted.needs_activation, wanted.weights), Terms(None, narrow, p.a)
        dh, weighted, dweights = products.gate_gradient(dy, p.weight, offsets, tokens, gate, h, weights, due, terms)
    if wanted.weights and p.bias is not None:
        by_bias = products.multiply(dy, p.bias[:, None].mT, offsets, tokens, empty(h, len(h), 1, dtype=torch.float32))
    out = _new_gradients(p, wanted.second)
    _fill(out, (dy, tokens), (weighted, None), narrow, late, column, offsets)
    return dh, dweights, by_bias, out


def _fake_x_gradient(dh: Tensor, rows: Rows, p: Projection, wanted: bool) -> tuple[Any, ...]:
    tokens = (dh if rows.slot_of_row is None else rows.row_of_slot).shape[0]
    narrow = None if p.b is None else dh.new_empty(dh.shape[0], p.b.shape[2])
    return dh.new_empty(tokens, p.weight.shape[2]) if wanted else None, narrow


@traceable(_fake_x_gradient)
@replayed
def _x_gradient(dh: Tensor, rows: Rows, p: Projection, wanted: bool) -> tuple[Any, ...]:
    """The gradient of `x` if it is `wanted`, and `dh` times the factor `b`."""
    narrow = None if p.b is None else products.multiply(dh, p.b, rows.offsets)
    if not wanted:
        return None, narrow
    terms, is_sorted = Terms(None, narrow, p.a), rows.slot_of_row is None
    if p.up is not None:
        dh, dup = dh.tensor_split(2, 1)
        terms = Terms(None, dup, p.up)
    dx = products.multiply(dh, p.weight, rows.offsets, zero_spare_rows=is_sorted, terms=terms)
    return dx if is_sorted else reduce_fused(dx, None, rows.row_of_slot), narrow


@traceable(lambda *args: _new_gradients(*args[-2:]))
@replayed
def _first_gradients(
    dh: Tensor, x: Any, narrow: Any, early: Any, ones: Any, rows: Rows, p: Projection, wanted: Projection
) -> Projection:
    out = _new_gradients(p, wanted)
    if p.up is None:
        _fill(out, (dh, None), (x, rows.tokens), narrow, early, ones, rows.offsets)
    else:
        _over_rows(out.bias, (dh, None), (ones, None), rows.offsets)
        for half, gradient in zip(dh.tensor_split(2, 1), (out.weight, out.up), strict=True):
            _over_rows(gradient, (half, None), (x, rows.tokens), rows.offsets)
    return out


def _new_gradients(p: Projection, wanted: Projection) -> Projection:
    new = Projection(*[empty_like(t) if due and t.ndim == 3 else None for t, due in zip(p, wanted, strict=True)])
    return new._replace(bias=empty(p.bias, *p.bias.shape, _COLUMNS)) if wanted.bias else new


_Operand = tuple[Any, Gather | None]  # rows, or the tokens from which to gather them


def _fill(out: Projection, dy: _Operand, x: _Operand, dy_b: Any, x_a: Any, ones: Any, offsets: Tensor) -> None:
    """A projection's gradients, from that of its output, its input, and each of those times the factor nearer to it."""
    _over_rows(out.weight, dy, x, offsets)
    _over_rows(out.bias, dy, (ones, None), offsets)
    _over_rows(out.a, (dy_b, None), x, offsets)
    _over_rows(out.b, dy, (x_a, None), offsets)


def _over_rows(out: Tensor | None, left: _Operand, right: _Operand, offsets: Tensor) -> None:
    """`out[e] = left.T @ right`, if there is an `out`. The kernels want the gathered or wider operand on the left."""
    if out is not None:
        if right[1] or (not left[1] and out.shape[1] < out.shape[2]):
            out, left, right = out.mT, right, left
        products.weight_gradient(left[0], right[0], offsets, left[1], out)
