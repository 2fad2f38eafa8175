"""What a consumer does with its six finished blocks. Results go out through lent stages, three blocks to each.

An epilogue returns the next stage to use, and the first one that it still holds.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ..gather import slots_of
from .blocks import BLOCK, rows_at, store_block
from .dialect import barrier
from .product import corner, has_third_row
from .ring import lent_blocks, release_lent, wait_full


@gluon.jit
def lent_stages(p: gl.tuple, tile: gl.tuple) -> gl.tensor:
    """How many stages `finish` takes."""
    if p.weights is not None:
        return gl.where(has_third_row(tile), 6, 4)
    elif p.h is not None:
        return gl.where(has_third_row(tile), 3, 2)
    else:
        return 1 if p.GATED else 2


@gluon.jit
def finish(
    p: gl.tuple, ring: gl.tuple, stage: gl.tensor, tile: gl.tuple, blocks: gl.tuple, consumer: gl.constexpr
) -> gl.tuple:
    if p.weights is not None:
        return _gate_gradient(p, ring, stage, tile, blocks, consumer)
    elif p.h is not None:
        return _gate_and_keep(p, ring, stage, tile, blocks, consumer)
    else:
        return _store(p, ring, stage, tile, blocks, consumer)


@gluon.jit
def _store(
    p: gl.tuple, ring: gl.tuple, stage: gl.tensor, tile: gl.tuple, blocks: gl.tuple, consumer: gl.constexpr
) -> gl.tuple:
    held = stage
    for first in gl.static_range(0, 3 if p.GATED else 6, 3):
        wait_full(ring, stage)
        lent = lent_blocks(ring, stage, consumer)
        for i in gl.static_range(3):
            block = (_gate(p, blocks, i) if p.GATED else blocks[first + i]).to(ring.a.dtype)
            lent[i].store(block.permute(1, 0) if p.OVER_ROWS and p.TRANSPOSED else block)
        _publish()
        for i in gl.static_range(3):
            store_block(p.out, _at(p, tile, consumer, first + i, 0), lent[i])
        stage += 1
    return stage, held


@gluon.jit
def _gate_and_keep(
    p: gl.tuple, ring: gl.tuple, stage: gl.tensor, tile: gl.tuple, h: gl.tuple, consumer: gl.constexpr
) -> gl.tuple:
    """Each stage takes a block of gate, of up, and of their activation."""
    held = stage
    for i in gl.static_range(3):
        if i < 2 or has_third_row(tile):
            wait_full(ring, stage)
            lent = lent_blocks(ring, stage, consumer)
            lent[0].store(h[2 * i].to(ring.a.dtype))
            lent[1].store(h[2 * i + 1].to(ring.a.dtype))
            lent[2].store(_gate(p, h, i).to(ring.a.dtype))
            _store_gated(p, p.h, tile, lent, consumer, i)
            stage += 1
    return stage, held


@gluon.jit
def _gate(p: gl.tuple, h: gl.tuple, i: gl.constexpr) -> gl.tensor:
    return p.GATE(h[2 * i], h[2 * i + 1], _sigmoid)[0]


@gluon.jit
def _gate_gradient(
    p: gl.tuple, ring: gl.tuple, stage: gl.tensor, tile: gl.tuple, sums: gl.tuple, consumer: gl.constexpr
) -> gl.tuple:
    """Each stage brings a block of gate and of up, and takes their gradients and the weighted activation."""
    da = ()
    for i in gl.static_range(6):
        da += (_round_now(sums[i], ring.a),)
    stage, held = _row_gradient(p, ring, stage, stage, tile, da[:4], consumer, 0)
    if has_third_row(tile):
        stage, held = _row_gradient(p, ring, stage, held, tile, da[4:], consumer, 4)
    return stage, held


@gluon.jit
def _row_gradient(
    p: gl.tuple,
    ring: gl.tuple,
    stage: gl.tensor,
    held: gl.tensor,
    tile: gl.tuple,
    da: gl.tuple,
    consumer: gl.constexpr,
    FIRST: gl.constexpr,
) -> gl.tuple:
    LAYOUT: gl.constexpr = da[0].type.layout
    rows = corner(p, tile, consumer, FIRST)[0] + gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))
    slot = slots_of(rows, tile.m_end, p.slots, p.slot_count)
    weight = gl.load(p.weights + slot, slot >= 0, other=0).to(gl.float32)[:, None]
    dweight = gl.zeros([BLOCK], gl.float32, gl.SliceLayout(1, LAYOUT))
    for i in gl.static_range(len(da)):
        wait_full(ring, stage)
        lent = lent_blocks(ring, stage, consumer)
        a, by_gate, by_up = p.GATE(lent[0].load(LAYOUT).to(gl.float32), lent[1].load(LAYOUT).to(gl.float32), _sigmoid)
        d = da[i].to(gl.float32)
        dweight += gl.sum(d * a, 1)
        if p.dh is not None:
            lent[0].store((d * weight * by_gate).to(ring.a.dtype))
            lent[1].store((d * weight * by_up).to(ring.a.dtype))
        if p.out is not None:
            lent[2].store((a * weight).to(ring.a.dtype))
        _store_gated(p, p.dh, tile, lent, consumer, FIRST + i)
        stage += 1
        held = release_lent(ring, held, stage, 1, (0 if p.dh is None else 2) + (0 if p.out is None else 1))
    if p.dweights is not None:
        gl.store(p.dweights + (2 * tile.n + consumer).to(gl.int64) * p.slot_count + slot, dweight, slot >= 0)
    return stage, held


@gluon.jit
def _store_gated(
    p: gl.tuple, h: gl.tensor, tile: gl.tuple, lent: gl.tuple, consumer: gl.constexpr, i: gl.constexpr
) -> None:
    """Start storing the first two `lent` blocks to the halves of `h`, and the third to the result."""
    _publish()
    if h is not None:
        for part in gl.static_range(2):
            store_block(h, _at(p, tile, consumer, i, part), lent[part])
    if p.out is not None:
        store_block(p.out, _at(p, tile, consumer, i, 0), lent[2])


@gluon.jit
def _publish() -> None:
    """Make what the warpgroup wrote to shared memory visible to the copy engine."""
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def _at(p: gl.tuple, tile: gl.tuple, consumer: gl.constexpr, i: gl.constexpr, part: gl.constexpr) -> gl.tuple:
    """Where a consumer's `i`th block goes in a result: past its end, if the tile has no such block."""
    m, n = corner(p, tile, consumer, i)
    if not p.OVER_ROWS:
        return rows_at(m, tile.m_end, part, n)
    else:
        m = gl.where(m < tile.m_end, m, p.a_width)
        return (tile.expert, part, n, m) if p.TRANSPOSED else (tile.expert, part, m, n)


@gluon.jit
def _round_now(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Frees half of `x`'s registers. The compiler would put a plain cast off until the value's use."""
    CODE: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if like.dtype.is_fp16() else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [x], like.dtype, is_pure=False, pack=2)


@gluon.jit
def _sigmoid(x: gl.tensor) -> gl.tensor:
    """One special-function instruction where the exact form takes two, and within 2**-12."""
    return 0.5 * gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [0.5 * x], gl.float32, True, 1) + 0.5
