"""What becomes of a finished tile of a product of rows."""

import triton
import triton.language as tl

from ..gates import activate, count_parts, differentiate, gate_and_up
from .mainloop import columns_of_h, pointers


@triton.jit
def finish(
    total: tl.tensor,
    out: tl.tuple,
    h: tl.tensor,
    m: tl.tensor,
    present: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    GATE: tl.constexpr,
) -> None:
    """Store `total`, or its activation, at those rows `m` that are `present`, and at the columns from `first` on."""
    if GATE is not None:
        parts = _halves(total) if count_parts(GATE.activation) == 2 else (total,)
        _store_h(h, parts, m, present, first, width, GATE)
        total = activate(parts, GATE, _sigmoid)
    _store(out, total, m, present, first, width)


@triton.jit
def gate_gradient(
    da: tl.tensor,
    unit: tl.tensor,
    weight: tl.tensor,
    out: tl.tuple,
    h: tl.tensor,
    dh: tl.tensor,
    m: tl.tensor,
    present: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    GATE: tl.constexpr,
) -> tl.tensor:
    """Store `dh` and the weighted activation, and return each row's share of its weight's gradient.

    It takes 32 columns at a time, since more would not fit in registers.
    """
    if da.shape[1] > 32:
        left, right = _halves(da)
        dweight = gate_gradient(left, unit, weight, out, h, dh, m, present, first, width, GATE)
        return dweight + gate_gradient(right, unit, weight, out, h, dh, m, present, first + left.shape[1], width, GATE)
    else:
        kept: tl.tuple = ()
        for part in tl.static_range(count_parts(GATE.activation)):
            at, inside = _part_of_h(part, m, present, first, width, da.shape[1], GATE)
            kept += (tl.load(h + at, inside, other=0).to(tl.float32),)
        d = da * unit
        a, gradient = differentiate(gate_and_up(kept, GATE), d * weight, GATE, _sigmoid)
        _store_h(dh, gradient, m, present, first, width, GATE)
        _store(out, a * weight, m, present, first, width)
        return tl.sum(d * a, 1)


@triton.jit
def _store(
    out: tl.tuple, block: tl.tensor, m: tl.tensor, present: tl.tensor, first: tl.tensor, width: tl.tensor
) -> None:
    if out is not None:
        n = first + tl.arange(0, block.shape[1])
        tl.store(pointers(out.data, m, n, out.strides), block, present[:, None] & (n < width)[None, :])


@triton.jit
def _store_h(
    h: tl.tensor,
    parts: tl.tuple,
    m: tl.tensor,
    present: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    GATE: tl.constexpr,
) -> None:
    if h is not None:
        for part in tl.static_range(len(parts)):
            at, inside = _part_of_h(part, m, present, first, width, parts[0].shape[1], GATE)
            tl.store(h + at, parts[part], inside)


@triton.jit
def _part_of_h(
    part: tl.constexpr,
    m: tl.tensor,
    present: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
) -> tl.tuple:
    n, inside = columns_of_h(tl.arange(part * WIDTH, (part + 1) * WIDTH), first, width, WIDTH, GATE)
    return pointers(0, m, n, (count_parts(GATE.activation) * width, 1)), present[:, None] & inside[None, :]


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))
