"""A consumer warpgroup: it multiplies its half of each tile. Every product has this one mainloop."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from .._versions import reinterpret
from .blocks import BLOCK, SWIZZLED
from .board import posted_tile
from .epilogues import finish
from .product import all_steps, has_third_row, in_b, is_narrow
from .ring import B_BLOCKS, STAGES, a_block, place_of, release, wait_full


@gluon.jit
def consume_tiles(p: gl.tuple, ring: gl.tuple, board: gl.tuple, consumer: gl.constexpr) -> None:
    turn = 0
    tile, stages = posted_tile(board, turn)
    while tile.m < tile.m_end:
        if p.NARROW and is_narrow(p, tile):
            _keep_apart()
            _consume(p, ring, stages, tile, consumer, 2 * BLOCK)
            _keep_apart()
        else:
            _consume(p, ring, stages, tile, consumer, 4 * BLOCK)
        turn += 1
        tile, stages = posted_tile(board, turn)


@gluon.jit
def _keep_apart() -> None:
    """Stops LLVM from merging the like starts and ends of two branches.

    Sums of two widths would then share registers. ptxas often finds no room for that, and waits after every wgmma.
    """
    gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _consume(
    p: gl.tuple, ring: gl.tuple, stages: gl.tuple, tile: gl.tuple, consumer: gl.constexpr, WIDTH: gl.constexpr
) -> None:
    """One tile of WIDTH columns. Of a narrow one, consumer 0 has the whole third row."""
    if (WIDTH == 4 * BLOCK or consumer == 0) and has_third_row(tile):
        blocks = _multiply(p, ring, stages, tile, consumer, WIDTH, True)
    else:
        blocks = _multiply(p, ring, stages, tile, consumer, WIDTH, False)
    finish(p, ring, stages.lent, stages.loan, tile, blocks, consumer)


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
    """What a sum starts from, for WIDTH columns from B's block FIRST on."""
    start = _zeros(WIDTH)
    if p.bias is None:
        return start
    elif WIDTH > BLOCK:
        halves = gl.join(_bias(p, tile, FIRST, WIDTH // 2), _bias(p, tile, FIRST + WIDTH // 2 // BLOCK, WIDTH // 2))
        return gl.convert_layout(halves.permute(0, 2, 1).reshape(start.shape), start.type.layout, assert_trivial=True)
    else:
        part, column = in_b(p, tile, FIRST)
        width = (p.out_width >> 3) * 8  # which it is already, but this lets the compiler load pairs
        n = column + gl.arange(0, BLOCK, gl.SliceLayout(0, start.type.layout))
        end = gl.where(tile.k_end > 0, 2 * width if p.GATED and p.GATE.interleaved else width, 0)
        at = p.bias + (tile.expert * (2 if p.GATED else 1) + part) * width + n
        bias = gl.load(at, n < end, other=0, volatile=True)  # or two sums would share registers, and then spill
        return gl.broadcast(bias.to(gl.float32)[None, :], start)[0]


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
