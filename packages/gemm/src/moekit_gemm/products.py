"""The products of an experts layer, with no autograd and no argument checks.

`x` holds the rows, or with `gather`, the tokens from which they are read. `offsets` [E + 1] is contiguous. Rows that
belong to no expert are never read, and unless asked for, not written.
"""

import torch
from torch import Tensor

from . import hopper, portable, reference
from ._replay import empty
from ._runtime import has_kernels, target
from .auxiliary import add_up
from .gates import Gate
from .gather import Gather
from .job import Job, Terms
from .portable.tiles import has_few_columns, is_thin

_NONE = Terms()


def multiply(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    gather: Gather | None = None,
    out: Tensor | None = None,
    zero_spare_rows: bool = False,
    terms: Terms = _NONE,
) -> Tensor:
    """`rows @ w[e] + terms`."""
    if out is None:
        out = _new_rows(x, gather, w.shape[2])
    _run(Job(_dense(x), w, offsets, gather, out, zero_spare_rows, terms))
    return out


def multiply_and_gate(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    gather: Gather | None,
    gate: Gate,
    keep: bool,
    zero_spare_rows: bool = False,
    terms: Terms = _NONE,
    up: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`gate(h)` for `h = rows @ w[e] + terms`; and `h`, if asked to `keep` it and the gate has an up half.

    `up`, if given, is that half of the weights, and `w` the gate half alone.
    """
    if up is not None and (up.stride() != w.stride() or (up.data_ptr() | w.data_ptr()) % 16):
        w, up = (half.clone(memory_format=torch.contiguous_format) for half in (w, up))
    width = w.shape[2] // gate.parts if up is None else w.shape[2]
    a = _new_rows(x, gather, width)
    h = _new_rows(x, gather, 2 * width) if keep and gate.parts == 2 else None
    _run(Job(_dense(x), w, offsets, gather, a, zero_spare_rows, terms, gate, h, up))
    return a, h


def gate_gradient(
    dy: Tensor,
    w: Tensor,
    offsets: Tensor,
    gather: Gather | None,
    gate: Gate,
    h: Tensor,
    weights: Tensor,
    wanted: tuple[bool, bool, bool],
    terms: Terms = _NONE,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Backward through `y = weight * gate(h) @ w[e].T`, with one of the contiguous `weights` for each slot.

    `terms` are added to `dy @ w[e]`. For a gate without an up half, pass the activation as `h`.

    Returns those that are `wanted` of: the gradient of `h`; `weight * gate(h)`, from which that of `w` follows; and
    the gradient of `weights`.
    """
    dh = _new_rows(dy, gather, h.shape[1]) if wanted[0] else None
    weighted = _new_rows(dy, gather, w.shape[2]) if wanted[1] else None
    shares = _run(Job(_dense(dy), w, offsets, gather, weighted, False, terms, gate, h, None, dh, weights, wanted[2]))
    return dh, weighted, None if shares is None else add_up(shares, empty(weights, *weights.shape))


def weight_gradient(x: Tensor, dy: Tensor, offsets: Tensor, gather: Gather | None, out: Tensor) -> Tensor:
    """`out[e] = rows.T @ dy[rows]`, which is zero for an expert with no rows."""
    _run(Job(_dense(x), _dense(dy), offsets, gather, out))
    return out


def decodes(w: Tensor, ids: Tensor) -> bool:
    """Whether `decode` suits such weights and `ids` [T, K]. With more tokens, masked rows outlast the weights."""
    return ids.shape[0] <= (64 if w.itemsize == 2 else 16) and ids.shape[1] <= 16 and w.numel() > 0 and has_kernels(w)


def decode(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, gate: Gate, biases: tuple[Tensor | None, ...] = (None, None)
) -> tuple[Tensor, Tensor]:
    """`gate(x[token] @ gate_up[e] + biases[0][e]) @ down[e] + biases[1][e]` for each slot; and its row, or -1."""
    return portable.decode.run(x, gate_up, down, ids.contiguous(), gate, biases, target(x.device))


def _run(job: Job) -> Tensor | None:
    card = target(job.x.device)
    if card.family == "reference":
        return reference.run(job)
    suits = card.forced or (hopper.pays(job) and not is_thin(job) and not has_few_columns(job))
    family = hopper if card.family == "hopper" and suits and hopper.takes(job) else portable
    return family.run(job, card)


def _new_rows(x: Tensor, gather: Gather | None, width: int) -> Tensor:
    return empty(x, (gather.slots if gather else x).shape[0], width)


def _dense(x: Tensor) -> Tensor:
    """Each row is read once for every column of tiles, so a copy that makes those reads wide pays for itself."""
    return x if x.stride(1) == 1 and x.stride(0) > 0 else x.contiguous()
