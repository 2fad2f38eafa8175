"""Everything moves in blocks of 64 x 64. This is how the copy engine (TMA) addresses them in global memory.

A descriptor's last four dimensions are (group, part, row, column). The parts are the gate and up halves of a gated
matrix; others have one. The engine reads zeros past the end of any dimension and writes nothing there, so the kernel
has no masked loads or stores for edges.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .._versions import reinterpret, tma_load, tma_store

BLOCK = gl.constexpr(64)
BLOCK_BYTES = gl.constexpr(8192)
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_EXPERT_BOX = [1, 1, 64, 64], gl.NVMMASharedLayout(128, 16, rank=4)
_ROW_BOX = [1, 1, 1, 64, 64], gl.NVMMASharedLayout(128, 16, rank=5)
_FAR = gl.constexpr(2**30)


def addressable(tensor: Tensor) -> bool:
    """Whether the engine can take `tensor`: its last dimension dense, and all else in steps of 16 bytes."""
    *strides, last = tensor.stride()
    return last == 1 and tensor.data_ptr() % 16 == 0 and all(stride > 0 and stride % 8 == 0 for stride in strides)


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """`addressable` has made these checks, at a fraction of the host time."""


def describe_experts(w: Tensor, row_parts: int = 1, column_parts: int = 1) -> TensorDescriptor:
    """`w` [E, rows, columns], whose group is the expert."""
    (experts, rows, columns), (expert_stride, stride, _) = w.shape, w.stride()
    rows, columns = rows // row_parts, columns // column_parts
    shape = [experts, row_parts * column_parts, rows, columns]
    strides = [expert_stride, columns if column_parts > 1 else rows * stride, stride, 1]
    return _Descriptor(w, shape, strides, *_EXPERT_BOX)


def describe_rows(x: Tensor, parts: int = 1) -> TensorDescriptor:
    """`x` [rows, columns] as overlapping groups: group g holds the FAR rows before row g.

    A block that starts part of the way down group g is thus cut off at row g, which lets `rows_at` end a block where
    an expert's rows end. Groups begin FAR rows back, but the base address must stay valid, since loads past an edge
    touch it. So a fifth dimension goes back instead: FAR steps along it make 2**65 bytes, which wrap, less FAR rows.
    """
    (rows, columns), stride = x.shape, x.stride(0)
    shape = [_FAR.value + 1, rows + 1, parts, _FAR.value, columns // parts]
    return _Descriptor(x, shape, [2**34 - stride, stride, columns // parts, stride, 1], *_ROW_BOX)


@gluon.jit
def rows_at(start: gl.tensor, end: gl.tensor, part: gl.tensor, column: gl.tensor) -> gl.tuple:
    """In a matrix from `describe_rows`, the block from row `start` on, without the rows from `end` on."""
    count = gl.minimum(gl.maximum(end - start, 0), BLOCK)
    return _FAR, start + count, part, _FAR - count, column


@gluon.jit
def load_block(matrix: gl.tensor, at: gl.tuple, block: gl.tensor, arrived: gl.tensor) -> None:
    tma_load(matrix, at, arrived, reinterpret(block, block.dtype, matrix.block_shape, matrix.layout))


@gluon.jit
def store_block(matrix: gl.tensor, at: gl.tuple, block: gl.tensor) -> None:
    tma_store(matrix, at, reinterpret(block, block.dtype, matrix.block_shape, matrix.layout))
