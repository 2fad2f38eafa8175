"""The interface of the grouped_gemm library, which MegaBlocks uses: group e owns the next `batch_sizes[e]` rows."""

import itertools

import torch
from torch import Tensor

from . import ops, products
from ._checks import FLOATS, INDICES, check, overlaps
from ._replay import empty, replayed
from .auxiliary import offsets_of


def gmm(
    a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool = False, trans_b: bool = False, c: Tensor | None = None
) -> Tensor:
    """Each group's `a_e @ b[e]`, `a_e @ b[e].T` with `trans_b`, or `a_e.T @ b_e` with `trans_a`. No autograd.

    `batch_sizes` [E] may be on the host, or on `a`'s device, where it is neither read back nor checked. Rows past the
    last group give zeros. `c`, if given, is overwritten and returned; it may be one of the inputs.
    """
    if c is None:
        return _gmm(a, b, batch_sizes, trans_a, trans_b, None)
    for name, tensor in ("a", a), ("b", b), ("c", c):
        check(name, tensor)
    torch.autograd.graph.increment_version(c)
    if not overlaps(c, a, b):
        return _gmm(a, b, batch_sizes, trans_a, trans_b, c)
    with torch.no_grad():
        return c.copy_(_gmm(a, b, batch_sizes, trans_a, trans_b, torch.empty_like(c)))


@replayed
def _gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_a: bool, trans_b: bool, c: Tensor | None) -> Tensor:
    if trans_a and trans_b:
        raise ValueError("trans_a and trans_b cannot both be set")
    offsets = _offsets(a, batch_sizes)
    ops.check_rows(a, offsets, None)
    if trans_a:
        check("b", b, (a.shape[0], "out"), [a.dtype], a.device)
        shape: tuple[int, ...] = batch_sizes.shape[0], a.shape[1], b.shape[1]
    else:
        b = _weights(a, b, batch_sizes, trans_b)
        shape = a.shape[0], b.shape[2]
    if c is None:
        c = empty(a, *shape)
    check("c", c, shape, [a.dtype], a.device)
    if trans_a:
        return products.weight_gradient(a, b, offsets, None, c)
    return products.multiply(a, b, offsets, out=c, zero_spare_rows=True)


def differentiable_gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """As `backend.gmm`, with gradients for `a` and `b`."""
    offsets = _offsets(a, batch_sizes)
    return ops.multiply(a, _weights(a, b, batch_sizes, trans_b), offsets)


def _weights(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool) -> Tensor:
    """`b` as [E, in, out]."""
    experts, inner = batch_sizes.shape[0], a.shape[1]
    check("b", b, (experts, "out", inner) if trans_b else (experts, inner, "out"), [a.dtype], a.device)
    return b.mT if trans_b else b


def _offsets(a: Tensor, batch_sizes: Tensor) -> Tensor:
    check("a", a, ("rows", "in"), FLOATS)
    check("batch_sizes", batch_sizes, ("E",), INDICES)
    if batch_sizes.shape[0] == 0:
        raise ValueError("batch_sizes must have at least one entry, got none")
    if not batch_sizes.is_cpu:
        check("batch_sizes", batch_sizes, device=a.device)
        return offsets_of(batch_sizes)
    sizes = batch_sizes.tolist()
    if min(sizes) < 0:
        raise ValueError(f"batch_sizes must not be negative, got {min(sizes)} for group {sizes.index(min(sizes))}")
    if sum(sizes) > a.shape[0]:
        raise ValueError(f"batch_sizes must add up to at most the {a.shape[0]} rows of a, got {sum(sizes)}")
    return torch.tensor([0, *itertools.accumulate(sizes)], device="cpu").to(a.device, non_blocking=True)
