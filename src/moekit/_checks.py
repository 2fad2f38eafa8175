"""Checks of arguments, whose errors name them. Each package links to this file."""

from collections.abc import Collection
from numbers import Integral

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int16, torch.int32, torch.int64)


def check(
    name: str,
    tensor: Tensor,
    shape: tuple[int | str, ...] | None = None,
    dtypes: Collection[torch.dtype] | None = None,
    device: torch.device | None = None,
) -> None:
    """Raise unless the argument `name` is such a tensor. A string in `shape` names a dimension of any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if shape is not None and not _fits(tensor.shape, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
    if dtypes is not None and tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} with the other arguments, got {tensor.device}")


def _fits(sizes: tuple[int, ...], shape: tuple[int | str, ...]) -> bool:
    if len(sizes) != len(shape):
        return False
    for size, wanted in zip(sizes, shape, strict=True):
        if not isinstance(wanted, str) and size != wanted:
            return False
    return True


def check_int(name: str, value: int, low: int, high: int = 2**31 - 1) -> int:
    """The argument `name` as a Python int, which is all that kernels take. Slots and rows are numbered in int32."""
    if not isinstance(value, int | Integral):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return int(value)


def overlaps(out: Tensor, *inputs: Tensor | None) -> bool:
    """Whether a kernel that writes `out` might overwrite one of its `inputs`, or another element of `out`."""
    start, end = _span(out)
    return 0 in out.stride() or any(t is not None and t.data_ptr() < end and start < _span(t)[1] for t in inputs)


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
