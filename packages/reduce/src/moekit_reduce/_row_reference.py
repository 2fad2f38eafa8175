"""The row sum and the row copy in plain PyTorch, which CPU tensors run. moekit-permute links to this file."""

import torch
from torch import Tensor

from ._row_pieces import as_bytes, count_rows


def is_filled(row_of_slot: Tensor, L: int) -> Tensor:
    return (row_of_slot >= 0) & (row_of_slot.long() < L)


def owners_reference(row_of_slot: Tensor, L: int) -> Tensor:
    """The token of each row, or -1."""
    filled = is_filled(row_of_slot, L)
    owners = row_of_slot.new_full((L,), -1, dtype=torch.int32)
    return owners.index_put((row_of_slot[filled].long(),), filled.nonzero()[:, 0].int())


@torch.no_grad()
def sum_rows_reference(
    y: Tensor,
    row_of_slot: Tensor,
    weights: Tensor | None,
    out: Tensor,
    row_scales: Tensor | None = None,
    scale: Tensor | None = None,
    round_products: bool = False,
) -> Tensor:
    wide = torch.promote_types(y.dtype, torch.float32)
    total = y.new_zeros(out.shape, dtype=wide)
    for k, filled in enumerate(is_filled(row_of_slot, len(y)).T):
        rows = row_of_slot[filled, k].long()
        factors = total.new_ones(len(rows)) if weights is None else weights[filled, k].to(wide)
        if row_scales is not None:
            factors = factors * row_scales[rows]
        products = y[rows].double() * factors[:, None]  # exact, as inside an fp32 FMA
        if round_products:
            products = products.to(wide).to(y.dtype)
        total[filled] = (total[filled] + products).to(wide)
    if scale is not None:
        total *= scale
    return out.copy_(total.clamp(-448, 448) if out.dtype == torch.float8_e4m3fn else total)


@torch.no_grad()
def copy_rows_reference(
    x: Tensor,
    row_of_slot: Tensor,
    out: Tensor | None,
    weights: Tensor | None = None,
    y: Tensor | None = None,
    dots: Tensor | None = None,
) -> None:
    filled = is_filled(row_of_slot, count_rows(out, y))
    rows, values = row_of_slot[filled].long(), as_bytes(x)[filled.nonzero()[:, 0]]
    if weights is not None:
        values = values.to(torch.promote_types(x.dtype, torch.float32))
        if y is not None and dots is not None:
            dots.zero_()[filled] = (values * y[rows]).sum(1).to(dots.dtype)
        values = (values * weights[filled][:, None].to(values.dtype)).to(x.dtype)
    if out is not None:
        as_bytes(out).zero_()[rows] = values
