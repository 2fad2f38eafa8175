"""The layer for experts that the fused kernels do not cover: the caller's functions run between moekit's ops."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from moekit_gemm import grouped_mm
from moekit_permute import expand_to_fused
from moekit_reduce import reduce_fused
from moekit_routing import plan


def experts(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    activation: Callable[[Tensor], Tensor],
    biases: tuple[Tensor, Tensor] | None = None,
    norm: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """As `moekit.experts` on `x` [T, H], with any `activation` of each row that `up` [E, any, H] makes.

    `biases` are added after the two products, and `norm(rows, their ids)` is applied before the weights.
    """
    if torch.is_autocast_enabled(x.device.type):
        x, up, down = (t.to(torch.get_autocast_dtype(x.device.type)) for t in (x, up, down))
    _, offsets, slot_of_row, row_of_slot = plan(ids, len(down))
    # An empty slot leaves a row of zeros, which passes for expert 0's and is never summed.
    expert = ids.flatten()[slot_of_row].long().where(slot_of_row >= 0, 0)

    def multiply(rows: Tensor, w: Tensor, i: int) -> Tensor:
        product = grouped_mm(rows.to(w.dtype), w.mT, offsets)
        return product if biases is None else product + F.embedding(expert, biases[i]).to(w.dtype)

    y = multiply(activation(multiply(expand_to_fused(x, row_of_slot, slot_of_row), up, 0)), down, 1)
    return reduce_fused(y if norm is None else norm(y, expert), weights, row_of_slot)
