"""The products of an experts layer, with no autograd and no argument checks.

`x` holds the rows, or with `gather`, the tokens from which they are read. `offsets` [E + 1] is contiguous. Rows that
belong to no expert are never read, and unless asked for, not written.
"""

from torch import Tensor

from . import hopper, portable
from ._replay import empty
from ._runtime import target
from .counters import add_up
from .gates import Gate
from .gather import Gather
from .job import Job
from .portable.decode import decodes as decodes
from .portable.tiles import is_thin


def multiply(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    gather: Gather | None = None,
    out: Tensor | None = None,
    zero_spare_rows: bool = False,
) -> Tensor:
    """`rows @ w[e]`."""
    if out is None:
        out = _new_rows(x, gather, w.shape[2])
    _run(Job(_dense(x), w, offsets, gather, out, zero_spare_rows))
    return out


def multiply_and_gate(
    x: Tensor, w: Tensor, offsets: Tensor, gather: Gather | None, gate: Gate, keep: bool, zero_spare_rows: bool = False
) -> tuple[Tensor, Tensor | None]:
    """`gate(h)` for `h = rows @ w[e]`, and if `keep`, also `h`."""
    a = _new_rows(x, gather, w.shape[2] // 2)
    h = _new_rows(x, gather, w.shape[2]) if keep else None
    _run(Job(_dense(x), w, offsets, gather, a, zero_spare_rows, gate, h))
    return a, h


def gate_gradient(
    dy: Tensor,
    w: Tensor,
    offsets: Tensor,
    gather: Gather,
    gate: Gate,
    h: Tensor,
    weights: Tensor,
    wanted: tuple[bool, bool, bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Backward through `y = weight * gate(h) @ w[e].T`, with one of the contiguous `weights` for each slot.

    Returns those that are `wanted` of: the gradient of `h`; `weight * gate(h)`, from which that of `w` follows; and
    the gradient of `weights`.
    """
    dh = _new_rows(dy, gather, h.shape[1]) if wanted[0] else None
    weighted = _new_rows(dy, gather, w.shape[2]) if wanted[1] else None
    shares = _run(Job(_dense(dy), w, offsets, gather, weighted, False, gate, h, dh, weights, wanted[2]))
    return dh, weighted, None if shares is None else add_up(shares, empty(weights, *weights.shape))


def weight_gradient(x: Tensor, dy: Tensor, offsets: Tensor, gather: Gather | None, out: Tensor) -> Tensor:
    """`out[e] = rows.T @ dy[rows]`, which is zero for an expert with no rows."""
    _run(Job(_dense(x), _dense(dy), offsets, gather, out))
    return out


def decode(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, gate: Gate) -> tuple[Tensor, Tensor]:
    """`gate(x[token] @ gate_up[e]) @ down[e]` for each slot, if `decodes` allows; and each slot's row, or -1."""
    return portable.decode.run(x, gate_up, down, ids.contiguous(), gate, target(x.device))


def _run(job: Job) -> Tensor | None:
    card = target(job.x.device)
    suits = card.forced or (hopper.pays(job) and not is_thin(job))
    family = hopper if card.family == "hopper" and suits and hopper.takes(job) else portable
    return family.run(job, card)


def _new_rows(x: Tensor, gather: Gather | None, width: int) -> Tensor:
    return empty(x, (gather.slots if gather else x).shape[0], width)


def _dense(x: Tensor) -> Tensor:
    """Each row is read once for every column of tiles, so a copy that makes those reads wide pays for itself."""
    return x if x.stride(1) == 1 and x.stride(0) > 0 else x.contiguous()
