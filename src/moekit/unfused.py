"""The layer for experts that the fused kernels do not cover: the caller's functions run between moekit's ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from moekit._runtime import FLOATS, check
from moekit.projection import Projection
from moekit.steps import Rows, by_token
from moekit_gemm import Gate, grouped_mm
from moekit_permute import expand_to_fused
from moekit_reduce import reduce_fused
from moekit_routing import plan


def run(
    x: Tensor,
    weights: Any,
    index: Any,
    first: Projection,
    second: Projection,
    gate: Gate | Callable[[Tensor], Tensor],
    norm: Callable[[Tensor, Tensor], Tensor] | None,
) -> Tensor:
    """As `fused.infer`, and differentiable. A row of no expert's passes for a row of zeros of some expert's."""
    E, _, I = second.weight.shape
    y, weights, index = by_token(x, weights, index)
    rows = index if isinstance(index, Rows) else Rows(*plan(index, E)[1:])
    if rows.slot_of_row is not None:
        y = expand_to_fused(y, rows.row_of_slot, rows.slot_of_row)
    count, offsets = y.shape[0], rows.offsets
    expert = torch.searchsorted(offsets, torch.arange(count, device=x.device), right=True) - 1
    owned, expert = ((expert >= 0) & (expert < E))[:, None], expert.clamp(0, E - 1)

    def project(y: Tensor, p: Projection) -> Tensor:
        out = grouped_mm(y, p.weight.mT, offsets)
        if p.up is not None:
            out = torch.cat([out, grouped_mm(y, p.up.mT, offsets)], 1)
        if p.a is not None:
            out = out + grouped_mm(grouped_mm(y, p.a.mT, offsets), p.b.mT, offsets)
        return out if p.bias is None else out + F.embedding(expert, p.bias).where(owned, 0)

    a = gate(project(y, first))
    check("the result of gate", a, (count, I), FLOATS, x.device)
    y = project(a.to(x.dtype), second)
    if norm is not None:
        y = norm(y, expert)
        check("the result of norm", y, (count, x.shape[-1]), FLOATS, x.device)
        y = y.where(owned, 0) if rows.row_of_slot is None else y
    return (y if rows.row_of_slot is None else reduce_fused(y, weights, rows.row_of_slot)).to(x.dtype).view(x.shape)
