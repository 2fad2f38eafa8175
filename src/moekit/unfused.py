"""The layer for experts that the fused kernels do not cover: the caller's functions run between moekit's ops."""

from typing import Any

import torch
from torch import Tensor

from moekit._checks import FLOATS, check
from moekit.arguments import Activation, Norm
from moekit.projection import Projection
from moekit.records import Rows, by_token
from moekit_gemm import grouped_mm
from moekit_permute import expand_to_fused
from moekit_reduce import reduce_fused


def run(
    x: Tensor,
    weights: Any,
    index: Any,
    first: Projection,
    second: Projection,
    gate: Activation,
    norm: Norm | None,
) -> Tensor:
    """As `fused.infer`, and differentiable. The functions meet a row that no expert owns as a row of zeros."""
    E, _, I = second.weight.shape
    y, weights, index = by_token(x, weights, index)
    rows = Rows.of(index, E)
    if rows.slot_of_row is not None:
        y = expand_to_fused(y, rows.row_of_slot, rows.slot_of_row)
    count, offsets = y.shape[0], rows.offsets

    def project(y: Tensor, p: Projection) -> Tensor:
        out = grouped_mm(y, p.weight.mT, offsets)
        if p.up is not None:
            out = torch.cat([out, grouped_mm(y, p.up.mT, offsets)], 1)
        if p.a is not None:
            out = out + grouped_mm(grouped_mm(y, p.a.mT, offsets), p.b.mT, offsets)
        return out if p.bias is None else out + grouped_mm(y.new_ones(count, 1), p.bias[:, None], offsets)

    a = gate(project(y, first))
    check("the result of gate", a, (count, I), FLOATS, x.device)
    y = project(a.to(x.dtype), second)
    if norm is not None:
        expert = torch.searchsorted(offsets, torch.arange(count, device=x.device), right=True) - 1
        y = norm(y, expert.clamp(0, E - 1))
        check("the result of norm", y, (count, x.shape[-1]), FLOATS, x.device)
        y = y.where(((expert >= 0) & (expert < E))[:, None], 0) if rows.row_of_slot is None else y
    return (y if rows.row_of_slot is None else reduce_fused(y, weights, rows.row_of_slot)).to(x.dtype).view(x.shape)
