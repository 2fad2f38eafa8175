"""The launches of the layer's forward pass, on checked arguments and outside autograd.

No permuted copy of `x` is written. A low-rank term is a narrow product, whose result joins the sum of the full one.
"""

from typing import Any

import torch
from torch import Tensor

from moekit.projection import Projection
from moekit.records import Kept, Rows, Wanted
from moekit_gemm import products
from moekit_gemm.gates import Gate
from moekit_gemm.gather import Gather
from moekit_gemm.job import Terms
from moekit_reduce import reduce_fused


def forward(
    x: Tensor, weights: Any, index: Any, first: Projection, second: Projection, gate: Gate, wanted: Wanted
) -> tuple[Tensor, Kept, Rows | None]:
    """The output, what `backward` needs beside the arguments, and the rows, unless they were given as `index`."""
    rows = Rows.of(index, second.weight.shape[0])
    up, early = None if first.up is None else first.up.mT, _terms(x, first, rows.offsets, rows.tokens)
    a, h = products.multiply_and_gate(
        x, first.weight.mT, rows.offsets, rows.tokens, gate, wanted.needs_h, terms=early, up=up
    )
    late = _terms(a, second, rows.offsets, None)
    y = products.multiply(a, second.weight.mT, rows.offsets, zero_spare_rows=rows.row_of_slot is None, terms=late)
    out = y if rows.row_of_slot is None else reduce_fused(y, weights, rows.row_of_slot)
    return out, Kept(a if h is None else h, early.x, late.x), None if rows is index else rows


def fake_forward(
    x: Tensor, _: Any, index: Any, first: Projection, second: Projection, gate: Gate, wanted: Wanted
) -> tuple[Tensor, Kept, Rows | None]:
    (E, _, I), count, rows = second.weight.shape, x.shape[0], None
    if not isinstance(index, Rows):
        count = index.numel()
        rows = Rows(*[x.new_empty(shape, dtype=torch.int32) for shape in (E + 1, count, index.shape)])
    narrow = [None if p.a is None else x.new_empty(count, p.a.shape[1]) for p in (first, second)]
    return x.new_empty(x.shape), Kept(x.new_empty(count, gate.parts * I if wanted.needs_h else I), *narrow), rows


def _terms(x: Tensor, p: Projection, offsets: Tensor, gather: Gather | None) -> Terms:
    return Terms(p.bias) if p.a is None else Terms(p.bias, products.multiply(x, p.a.mT, offsets, gather), p.b.mT)
