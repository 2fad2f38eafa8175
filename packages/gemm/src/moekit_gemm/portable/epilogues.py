"""What becomes of a finished tile of a product of rows."""

import triton
import triton.language as tl

from .mainloop import pointers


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
    n = first + tl.arange(0, total.shape[1] // (1 if GATE is None else 2))
    inside = present[:, None] & (n < width)[None, :]
    if GATE is not None:
        gate, up = _halves(total)
        if h is not None:
            tl.store(pointers(h, m, n, (2 * width, 1)), gate, inside)
            tl.store(pointers(h + width, m, n, (2 * width, 1)), up, inside)
        total = GATE(gate, up, _sigmoid)[0]
    tl.store(pointers(out.data, m, n, out.strides), total, inside)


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
        n = first + tl.arange(0, da.shape[1])
        inside = present[:, None] & (n < width)[None, :]
        in_h = pointers(0, m, n, (2 * width, 1))
        gate, up = tl.load(h + in_h, inside, other=0), tl.load(h + in_h + width, inside, other=0)
        a, by_gate, by_up = GATE(gate.to(tl.float32), up.to(tl.float32), _sigmoid)
        d = da * unit
        if dh is not None:
            tl.store(dh + in_h, d * weight * by_gate, inside)
            tl.store(dh + in_h + width, d * weight * by_up, inside)
        if out is not None:
            tl.store(pointers(out.data, m, n, out.strides), a * weight, inside)
        return tl.sum(d * a, 1)


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))
