"""The ops in plain PyTorch, for any device and dtype: their specification, and what CPU tensors run."""

import torch
from torch import Tensor
from torch.nn import functional as F

from . import gates


@torch.autocast("cpu", enabled=False)
def grouped_mm(
    x: Tensor, w: Tensor, offsets: Tensor, *, gather: Tensor | None = None, gate: str | None = None
) -> Tensor:
    rows = _gathered(x, gather)
    h = rows.new_zeros(len(rows), w.shape[2])
    for own, matrix in zip(_groups(offsets, len(rows)), w.unbind(), strict=True):
        h[own] = rows[own] @ matrix
    return h if gate is None else gates.named(gate)(h)


@torch.autocast("cpu", enabled=False)
def grouped_weight_grad(x: Tensor, dy: Tensor, offsets: Tensor, *, gather: Tensor | None = None) -> Tensor:
    rows = _gathered(x, gather)
    return torch.stack([rows[own].T @ dy[own] for own in _groups(offsets, len(rows))])


def _groups(offsets: Tensor, rows: int) -> list[slice]:
    bounds = offsets.long().clamp(0, rows).tolist()
    return list(map(slice, bounds, bounds[1:]))


def _gathered(x: Tensor, gather: Tensor | None) -> Tensor:
    return x if gather is None else F.pad(x, (0, 0, 0, 1))[inside_or_past(gather, len(x))]


def inside_or_past(gather: Tensor, count: int) -> Tensor:
    """`gather`, with `count` in place of every index outside [0, count)."""
    gather = gather.long()
    return gather.where((gather >= 0) & (gather < count), count)
