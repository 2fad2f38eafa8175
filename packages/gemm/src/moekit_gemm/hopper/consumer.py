"""A consumer warpgroup: it multiplies its half of each tile. Every product has this one mainloop."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from .blocks import BLOCK, SWIZZLED
from .board import posted_tile
from .dialect import reinterpret
from .epilogues import finish
from .product import all_steps, has_third_row, in_b, is_narrow
from .ring import B_BLOCKS, STAGES, a_block, place_of, release, wait_full


@gluon.jit
def consume_tiles(p: gl.tuple, ring: gl.tuple, board: gl.tuple, consumer: gl.constexpr) -> None:
    turn = 0
    tile, stages = posted_tile(board, turn)
    while tile.m < tile.m_end:
        if p.NARROW and is_narrow(p, tile):
            if has_third_row(tile) and consumer == 0:
                blocks = _multiply(p, ring, stages, tile, consumer, 2 * BLOCK, True)
            else:
                blocks = _multiply(p, ring, stages, tile, consumer, 2 * BLOCK, False)
        elif has_third_row(tile):
            blocks = _multiply(p, ring, stages, tile, consumer, 4 * BLOCK, True)
        else:
            blocks = _multiply(p, ring, stages, tile, consumer, 4 * BLOCK, False)
        finish(p, ring, stages.lent, stages.loan, tile, blocks, consumer)
        turn += 1
        tile, stages = posted_tile(board, turn)


@gluon.jit
def _multiply(
    p: gl.tuple,
    ring: gl.tuple,
    stages: gl.tuple,
    tile: gl.tuple,
    consumer: gl.constexpr,
    WIDTH: gl.constexpr,
    THIRD_ROW: gl.constexpr,
) -> gl.tuple:
    """The consumer's six blocks, summed over the tile's stages. Those skipped are zeros."""
    sums = _bias(p, tile, 0, WIDTH), _bias(p, tile, 2 * consumer, 2 * BLOCK) if THIRD_ROW else _zeros(2 * BLOCK)
    sums = _step(p, ring, stages.first, sums, consumer, WIDTH, THIRD_ROW, p.bias is not None)
    for stage in range(stages.second, stages.second + all_steps(p, tile) - 1):
        sums = _step(p, ring, stage, sums, consumer, WIDTH, THIRD_ROW, True)
    return _blocks(sums[0]) + (_blocks(_zeros(WIDTH)) if WIDTH == 2 * BLOCK else ()) + _blocks(sums[1])


@gluon.jit
def _step(
    p: gl.tuple,
    ring: gl.tuple,
    stage: gl.tensor,
    sums: gl.tuple,
    consumer: gl.constexpr,
    WIDTH: gl.constexpr,
    THIRD_ROW: gl.constexpr,
    ADD: gl.constexpr,
) -> gl.tuple:
    """One stage's products. While a consumer is between steps, the other one keeps the tensor cores busy."""
    own, third = sums
    wait_full(ring, stage)
    a, b = _operands(p, ring, stage, consumer, 0, WIDTH)
    own = hopper.warpgroup_mma(a, b, own, use_acc=ADD, is_async=True)
    if THIRD_ROW:
        a, half = _operands(p, ring, stage, 2, consumer, 2 * BLOCK)
        third = hopper.warpgroup_mma(a, half, third, use_acc=ADD, is_async=True)
        own, third = hopper.warpgroup_mma_wait(0, deps=(own, third))
    else:
        own = hopper.warpgroup_mma_wait(0, deps=(own,))
    release(ring, stage)
    return own, third


@gluon.jit
def _operands(
    p: gl.tuple, ring: gl.tuple, stage: gl.tensor, i: gl.constexpr, j: gl.constexpr, WIDTH: gl.constexpr
) -> gl.tuple:
    """Block `i` of A, and the `j`th run of WIDTH columns of B. Adjacent blocks are one matrix, either way round."""
    a = a_block(ring, stage, i)
    RUNS: gl.constexpr = B_BLOCKS * BLOCK // WIDTH
    if p.TRANSPOSED and not p.OVER_ROWS:
        b = reinterpret(ring.b, a.dtype, [STAGES * RUNS, WIDTH, BLOCK], SWIZZLED)
        return a, b.index(place_of(stage) * RUNS + j).permute((1, 0))
    else:
        b = reinterpret(ring.b, a.dtype, [STAGES * RUNS, BLOCK, WIDTH], SWIZZLED)
        return a.permute((1, 0)) if p.OVER_ROWS else a, b.index(place_of(stage) * RUNS + j)


@gluon.jit
def _bias(p: gl.tuple, tile: gl.tuple, FIRST: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    """What a sum starts from, for WIDTH columns from B's block FIRST on. Widths count in eights, so loads are wide."""
    start = _zeros(WIDTH)
    if p.bias is not None:
        j = gl.arange(0, WIDTH, gl.SliceLayout(0, start.type.layout))
        eighths, PARTS = p.out_width >> 3, 2 if p.GATED else 1
        if p.GATED and not p.INTERLEAVED:
            part, n, end = j // BLOCK % 2, j // (2 * BLOCK) * BLOCK + j % BLOCK, eighths
        else:
            part, n, end = 0, j, eighths * PARTS
        first = in_b(p, tile, FIRST)[1] >> 3
        at = p.bias + ((tile.expert * PARTS + part) * eighths + first) * 8 + n
        bias = gl.load(at, n // 8 < gl.where(tile.k_end > 0, end - first, 0), other=0).to(gl.float32)
        start = gl.broadcast(bias[None, :], start)[0]
    return start


@gluon.jit
def _zeros(WIDTH: gl.constexpr) -> gl.tensor:
    return gl.zeros([BLOCK, WIDTH], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16]))


@gluon.jit
def _blocks(x: gl.tensor) -> gl.tuple:
    """`x` cut into blocks. No value leaves its register."""
    if x.shape[1] == BLOCK:
        return (gl.convert_layout(x, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]), assert_trivial=True),)
    else:
        left, right = x.reshape([BLOCK, 2, x.shape[1] // 2]).permute(0, 2, 1).split()
        return _blocks(left) + _blocks(right)
