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


class _Weights(NamedTuple):
    data: Tensor
    expert_stride: int  # Triton loses a stride of 1 from a tuple that is nested here
    in_stride: int
    out_stride: int
    bias: Tensor | None
    up: Tensor | None


def expert_weights(w: Tensor | None, bias: Tensor | None = None, up: Tensor | None = None) -> _Weights | None:
    return None if w is None else _Weights(w, w.stride(0), w.stride(1), w.stride(2), bias, up)


def precision(x: Tensor) -> str:
    return "tf32" if x.dtype == torch.float32 and allows_tf32() else "ieee"


@triton.jit
def pointers(data: tl.tensor, rows: tl.tensor, columns: tl.tensor, strides: tl.tuple) -> tl.tensor:
    return data + rows.to(tl.int64)[:, None] * strides[0] + columns.to(tl.int64)[None, :] * strides[1]


@triton.jit
def columns_of_h(j: tl.tensor, first: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr, GATE: tl.constexpr) -> tl.tuple:
    """A tile makes WIDTH of the result's `width` columns, from `first` on, out of as many of `h` or twice as many.

    This is where in `h` its columns `j` lie, and whether they exist.
    """
    if GATE is not None and GATE.interleaved:
        return 2 * first + j, 2 * first + j < 2 * width
    else:
        n = first + j % WIDTH
        return n + j // WIDTH * width, n < width


@triton.jit
def multiply_rows(
    total: tl.tensor,
    x: tl.tuple,
    token: tl.tensor,
    w: tl.tuple,
    expert: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    exists: tl.tensor,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Add the tile's columns of `x[token] @ w[expert] + bias[expert]` to `total`, if that expert `exists`.

    A token of -1 is a row of zeros.
    """
    j, k, expert = tl.arange(0, total.shape[1]), tl.arange(0, DEPTH), expert.to(tl.int64)
    n, inside = columns_of_h(j, first, width, WIDTH, GATE)
    if w.bias is not None:
        if exists:
            total += tl.load(w.bias + expert * width * (total.shape[1] // WIDTH) + n, inside, other=0)[None, :]
    a = pointers(x.data, token, k, x.strides)
    if w.up is None:
        data = w.data
    else:
        data, n = tl.multiple_of(tl.where(j[None, :] < WIDTH, w.data, w.up), [16, 16]), first + j % WIDTH
    b = pointers(data + expert * w.expert_stride, k, n, (w.in_stride, w.out_stride))
    for done in range(0, tl.where(exists, inner, 0), DEPTH):
        left = tl.load(a, (token >= 0)[:, None] & (k < inner - done)[None, :], other=0)
        right = tl.load(b, (k < inner - done)[:, None] & inside[None, :], other=0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        a += DEPTH * tl.cast(x.strides[1], tl.int64)
        b += DEPTH * tl.cast(w.in_stride, tl.int64)
    return total
