"""The two gatherer warps: Hopper's copy engine cannot gather, so if A is gathered, their threads copy it into the ring.

They have a step's time for 24 copies each, so every instruction counts here.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from .._versions import async_load
from ..gather import existing, read_slots, tokens_of
from .blocks import BLOCK
from .board import posted_tile
from .product import has_third_row, steps
from .ring import A_BLOCKS, a_block, wait_empty

THREADS = gl.constexpr(64)
_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [2, 1], [1, 0]))  # 16 bytes a thread


@gluon.constexpr_function
def count_fillers(x: gl.tensor) -> int:
    """The arrivals that make a stage full: the loader's, and if there is an `x` to gather, each of these threads'."""
    return 1 if x is None else 1 + THREADS.value


@gluon.jit
def gather_tiles(p: gl.tuple, ring: gl.tuple, board: gl.tuple) -> None:
    if p.x is not None:
        turn = 0
        tile, stages = posted_tile(board, turn)
        while tile.m < tile.m_end:
            _gather_tile(p, ring, tile, stages)
            turn += 1
            tile, stages = posted_tile(board, turn)


@gluon.jit
def _gather_tile(p: gl.tuple, ring: gl.tuple, tile: gl.tuple, stages: gl.tuple) -> None:
    """A weight gradient goes down the rows, and reads their slots a step ahead. Other products go along them."""
    if p.OVER_ROWS:
        slots = _read_slots(p, tile.k, tile.k_end)
    else:
        starts: gl.tuple = ()
        for i in gl.static_range(A_BLOCKS):
            starts += (_starts(p, _read_slots(p, tile.m + i * BLOCK, tile.m_end)),)
    for step in range(steps(tile)):
        stage, k = gl.where(step == 0, stages.first, stages.second + step - 1), tile.k + step * BLOCK
        if p.OVER_ROWS:
            start, slots = _starts(p, slots), _read_slots(p, k + BLOCK, tile.k_end)
        full = wait_empty(ring, stage)
        for i in gl.static_range(A_BLOCKS):
            if i < 2 or has_third_row(tile):
                if p.OVER_ROWS:
                    _copy(p, start, tile.m, i * BLOCK, tile.m_end, a_block(ring, stage, i))
                else:
                    _copy(p, starts[i], k, 0, tile.k_end, a_block(ring, stage, i))
        async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _read_slots(p: gl.tuple, row: gl.tensor, end: gl.tensor) -> gl.tensor:
    return read_slots(row + gl.arange(0, BLOCK, gl.SliceLayout(1, _LAYOUT)), end, p.slots)


@gluon.jit
def _starts(p: gl.tuple, slots: gl.tensor) -> gl.tensor:
    """Where each slot's token starts in x, or -1. Counted in 16-byte chunks, these fit in one register each."""
    tokens = tokens_of(existing(slots, p.slot_count), p.TOP_K)
    return gl.where(tokens >= 0, tokens * (p.x_stride >> 3), -1)[:, None]


@gluon.jit
def _copy(
    p: gl.tuple, starts: gl.tensor, column: gl.tensor, SHIFT: gl.constexpr, end: gl.tensor, block: gl.tensor
) -> None:
    """Start copying the columns from `column + SHIFT` on, with zeros for missing tokens and from `end` on."""
    lanes = gl.arange(0, BLOCK, gl.SliceLayout(0, _LAYOUT))[None, :]
    chunks = (column >> 3) + lanes // 8
    source = p.x + ((starts + chunks).to(gl.uint32).to(gl.int64) * 8 + lanes % 8) + SHIFT
    least = gl.where(chunks < (end - SHIFT) >> 3, 0, 2**31 - 1)  # so that one comparison checks row and column
    async_load(block, source, starts >= least, cache_modifier=".cg")
