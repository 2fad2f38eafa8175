"""What a consumer does with its six finished blocks. Each epilogue fills the loans from `stage` and `loan` on."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..gates import activate, as_stored, count_parts, differentiate, gate_and_up
from ..gather import slots_of
from ..headroom import row_units
from .blocks import BLOCK
from .product import corner, has_third_row, loans
from .ring import hand_over, lent_blocks, wait_full


@gluon.jit
def finish(
    p: gl.tuple,
    ring: gl.tuple,
    stage: gl.tensor,
    loan: gl.tensor,
    tile: gl.tuple,
    blocks: gl.tuple,
    consumer: gl.constexpr,
) -> None:
    if p.weights is not None:
        _gate_gradient(p, ring, stage, loan, tile, blocks, consumer)
    elif p.h is not None:
        for i in gl.static_range(3):
            # A branch that is always taken stops ptxas from starting on the second pair early, which spills.
            if i == 0 or (stage >= 0 if i == 1 else has_third_row(tile)):
                _write(p, ring, stage + i, loan + i, (blocks[2 * i], blocks[2 * i + 1]), blocks, consumer, i)
    elif p.GATED:
        _write(p, ring, stage, loan, (), blocks, consumer, 0)
    else:
        for i in gl.static_range(2):
            _write(p, ring, stage + i, loan + i, blocks[3 * i : 3 * i + 3], blocks, consumer, 0)


@gluon.jit
def _write(
    p: gl.tuple,
    ring: gl.tuple,
    stage: gl.tensor,
    loan: gl.tensor,
    plain: gl.tuple,
    h: gl.tuple,
    consumer: gl.constexpr,
    FIRST: gl.constexpr,
) -> None:
    """Fill a loan with the `plain` blocks, and what is left of it with the activations of `h`'s pairs from FIRST on."""
    wait_full(ring, stage)
    lent = lent_blocks(ring, stage, consumer)
    for i in gl.static_range(3):
        if i >= len(plain):
            block = activate(h[2 * (FIRST + i - len(plain)) :][:2], p.GATE, _sigmoid)
        elif p.GATE is not None and not p.GATED:
            block = activate((plain[i],), p.GATE, _sigmoid)
        else:
            block = plain[i]
        block = gl.convert_layout(block.to(ring.a.dtype), h[0].type.layout)  # if interleaved, it is in single columns
        lent[i].store(block.permute(1, 0) if p.OVER_ROWS and p.TRANSPOSED else block)
    hand_over(ring, loan)


@gluon.jit
def _gate_gradient(
    p: gl.tuple,
    ring: gl.tuple,
    stage: gl.tensor,
    loan: gl.tensor,
    tile: gl.tuple,
    sums: gl.tuple,
    consumer: gl.constexpr,
) -> None:
    """Each loan brings the `h` of one block, and takes its gradient and the weighted activation."""
    LAYOUT: gl.constexpr = sums[0].type.layout
    slot, weight = _slots(p, tile, consumer, 0, LAYOUT)
    third_slot, third_weight = _slots(p, tile, consumer, 4, LAYOUT)
    dweight = gl.zeros_like(weight)
    unit, third_unit = row_units(sums[:4], ring.a), row_units(sums[4:], ring.a)
    da: gl.tuple = ()
    for j in gl.static_range(6):
        da += (_round_now(sums[j] * (1 / (unit if j < 4 else third_unit))[:, None], ring.a),)
    # Unrolled, this loop would overflow the instruction cache. Registers cannot be indexed, so the blocks move up.
    for i in range(loans(p, tile)):
        wait_full(ring, stage + i)
        lent = lent_blocks(ring, stage + i, consumer)
        d, da = da[0].to(gl.float32) * unit[:, None], da[1:] + da[5:]
        a, dh = differentiate(_read_h(p, lent, d), d * weight[:, None], p.GATE, _sigmoid)
        dweight += gl.sum(d * a, 1)
        if p.dh is not None:
            for j in gl.static_range(count_parts(p.GATE.activation)):
                lent[j].store(dh[j].to(ring.a.dtype))
        if p.out is not None:
            lent[2].store((a * weight[:, None]).to(ring.a.dtype))
        hand_over(ring, loan + i)
        if i == 3 or i == 5:  # the last block of a row
            if p.dweights is not None:
                gl.store(p.dweights + (2 * tile.n + consumer).to(gl.int64) * p.slot_count + slot, dweight, slot >= 0)
            slot, weight, unit, dweight = third_slot, third_weight, third_unit, gl.zeros_like(weight)


@gluon.jit
def _read_h(p: gl.tuple, lent: gl.tuple, like: gl.tensor) -> gl.tuple:
    """The gate and up that a loan holds, in fp32 and in the layout of `like`."""
    stored, parts = (), ()  # type: gl.tuple, gl.tuple
    for j in gl.static_range(count_parts(p.GATE.activation)):
        stored += (lent[j].load(as_stored((like, like), p.GATE)[0].type.layout).to(gl.float32),)
    for j in gl.static_range(count_parts(p.GATE.activation)):
        parts += (gl.convert_layout(gate_and_up(stored, p.GATE)[j], like.type.layout, assert_trivial=True),)
    return parts


@gluon.jit
def _slots(p: gl.tuple, tile: gl.tuple, consumer: gl.constexpr, i: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """The slot and the weight of each row of a consumer's `i`th block."""
    rows = corner(p, tile, consumer, i)[0] + gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))
    slot = slots_of(rows, tile.m_end, p.slots, p.slot_count)
    return slot, gl.load(p.weights + slot, slot >= 0, other=0).to(gl.float32)


@gluon.jit
def _round_now(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Frees half of `x`'s registers. The compiler would put a plain cast off until the value's use."""
    CODE: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if like.dtype.is_fp16() else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [x], like.dtype, is_pure=False, pack=2)


@gluon.jit
def _sigmoid(x: gl.tensor) -> gl.tensor:
    """One special-function instruction where the exact form takes two, and within 2**-12."""
    return 0.5 * gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [0.5 * x], gl.float32, True, 1) + 0.5
