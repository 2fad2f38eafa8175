"""The small jobs around a product. PyTorch's kernels would break the chain of overlapped launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from ._launch import launch, start_next_kernel, wait_for_inputs
from ._replay import empty
from ._runtime import cdiv, has_kernels
from ._trace import traceable

_BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["count"])
def _zeros_kernel(out: tl.tensor, count: tl.tensor) -> None:
    wait_for_inputs()
    start_next_kernel()
    i = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    tl.store(out + i, 0, i < count)


def zeros(like: Tensor, *shape: int, dtype: torch.dtype) -> Tensor:
    out = empty(like, *shape, dtype=dtype)
    launch(_zeros_kernel, cdiv(out.numel(), _BLOCK.value), out.device, out, out.numel())
    return out


@triton.jit(do_not_specialize=["parts", "stride", "count"])
def _add_up_kernel(shares: tl.tensor, parts: tl.tensor, stride: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    wait_for_inputs()
    i = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    total = tl.zeros([256], tl.float32)
    for first in range(0, parts, 8):
        part = first + tl.arange(0, 8)[:, None]
        total += tl.sum(tl.load(shares + part.to(tl.int64) * stride + i, (part < parts) & (i < count), other=0), 0)
    tl.store(out + i, total, i < count)


def add_up(shares: Tensor, out: Tensor) -> Tensor:
    """Fill the contiguous `out` with the sums of the first columns of `shares`."""
    count = out.numel()
    if not has_kernels(out):
        return out.copy_(shares[:, :count].sum(0).view_as(out))
    launch(_add_up_kernel, cdiv(count, 256), out.device, shares, len(shares), shares.stride(0), out, count, num_warps=8)
    return out


@triton.jit(do_not_specialize=["count"])
def _offsets_kernel(sizes: tl.tensor, stride: tl.tensor, count: tl.tensor, offsets: tl.tensor) -> None:
    wait_for_inputs()
    total = tl.cast(0, tl.int64)
    for first in range(0, count + 1, _BLOCK):
        i = first + tl.arange(0, _BLOCK)
        before = tl.load(sizes + (i - 1).to(tl.int64) * stride, (i > 0) & (i <= count), other=0).to(tl.int64)
        tl.store(offsets + i, total + tl.cumsum(before, 0), i <= count)
        total += tl.sum(before, 0)


@traceable(lambda sizes: sizes.new_empty(sizes.shape[0] + 1, dtype=torch.int64))
def offsets_of(sizes: Tensor) -> Tensor:
    """Zero, and then the running totals of `sizes`."""
    if not has_kernels(sizes):
        return F.pad(sizes.cumsum(0), (1, 0))
    offsets = empty(sizes, len(sizes) + 1, dtype=torch.int64)
    launch(_offsets_kernel, 1, sizes.device, sizes, sizes.stride(0), len(sizes), offsets)
    return offsets
