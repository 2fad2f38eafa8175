"""The product of some rows with an expert's weights, and how kernels take their matrices."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._runtime import allows_tf32


class _Matrix(NamedTuple):
    data: Tensor
    strides: tuple[int, ...]


def matrix(tensor: Tensor | None) -> _Matrix | None:
    return None if tensor is None else _Matrix(tensor, tensor.stride())


def precision(x: Tensor) -> str:
    return "tf32" if x.dtype == torch.float32 and allows_tf32() else "ieee"


@triton.jit
def pointers(data: tl.tensor, rows: tl.tensor, columns: tl.tensor, strides: tl.tuple) -> tl.tensor:
    return data + rows.to(tl.int64)[:, None] * strides[0] + columns.to(tl.int64)[None, :] * strides[1]


@triton.jit
def multiply_rows(
    x: tl.tuple,
    token: tl.tensor,
    w: tl.tuple,
    expert: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    k_end: tl.tensor,
    WIDTH: tl.constexpr,
    N: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`x[token] @ w[expert]`, for WIDTH columns from `first` on; if N is twice that, for those of both gate and up.

    A token of -1 gives zeros. So does a `k_end` of 0, which otherwise equals `inner`.
    """
    j, k = tl.arange(0, N), tl.arange(0, DEPTH)
    n = first + j % WIDTH
    a = pointers(x.data, token, k, x.strides)
    b = pointers(w.data + expert.to(tl.int64) * w.strides[0], k, n + j // WIDTH * width, w.strides[1:])
    total = tl.zeros([token.shape[0], N], tl.float32)
    for done in range(0, k_end, DEPTH):
        left = tl.load(a, (token >= 0)[:, None] & (k < inner - done)[None, :], other=0)
        right = tl.load(b, (k < inner - done)[:, None] & (n < width)[None, :], other=0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        a += DEPTH * tl.cast(x.strides[1], tl.int64)
        b += DEPTH * tl.cast(w.strides[1], tl.int64)
    return total
