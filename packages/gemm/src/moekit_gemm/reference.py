"""The ops in plain PyTorch, for any device and dtype: their specification, and what CPU tensors run."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ._autograd import pull_back
from .gates import Gate, as_gate
from .job import Job


@torch.autocast("cpu", enabled=False)
def grouped_mm(
    x: Tensor, w: Tensor, offsets: Tensor, *, gather: Tensor | None = None, gate: str | Gate | None = None
) -> Tensor:
    rows = _gathered(x, gather)
    h = rows.new_zeros(len(rows), w.shape[2])
    for own, matrix in zip(_groups(offsets, len(rows)), w.unbind(), strict=True):
        h[own] = rows[own] @ matrix
    return h if gate is None else as_gate(gate)(h)


@torch.autocast("cpu", enabled=False)
def grouped_weight_grad(x: Tensor, dy: Tensor, offsets: Tensor, *, gather: Tensor | None = None) -> Tensor:
    rows = _gathered(x, gather)
    return torch.stack([rows[own].T @ dy[own] for own in _groups(offsets, len(rows))])


@torch.no_grad()
def run(job: Job) -> Tensor | None:
    """One of `products`, as a family of kernels would run it."""
    offsets, (bias, more, by), gate = job.offsets, job.terms, job.gate
    tokens = job.gather and job.gather.slots // job.gather.top_k
    if job.over_rows:
        job.experts.copy_(grouped_weight_grad(job.x, job.b, offsets, gather=tokens))
        return None
    w = job.b if job.up is None else torch.cat([job.b, job.up], 2)
    total = grouped_mm(job.x, w, offsets, gather=tokens).float()
    if more is not None and by is not None:
        total += grouped_mm(more, by, offsets)
    if bias is not None:
        total += grouped_mm(bias.new_ones(len(total), 1), bias[:, None], offsets)
    if gate is not None and job.h is not None and job.weights is not None:
        return _gate_gradient(job, total, gate, job.h.float(), job.weights.flatten())
    _store(job.h, total)
    _store(job.out, total if gate is None else gate(total))
    return None


def _gate_gradient(job: Job, da: Tensor, gate: Gate, h: Tensor, weights: Tensor) -> Tensor | None:
    start, end = job.offsets[[0, -1]].long().clamp(0, len(da)).tolist()
    slots = (job.gather.slots if job.gather else torch.arange(len(da), device=da.device))[start:end]
    weight = torch.zeros_like(da[:, :1])
    weight[start:end] = weights[slots, None]
    a, dh = pull_back(gate.__call__, h if gate.parts == 2 else h.sqrt(), da * weight)
    _store(job.dh, dh)
    _store(job.out, a * weight)
    shares = da.new_zeros(1, job.slot_count)
    shares[0, slots] = (da * a).sum(1)[start:end]
    return shares if job.wants_dweights else None


def _store(out: Tensor | None, values: Tensor) -> None:
    if out is not None:
        out.copy_(values)


def _groups(offsets: Tensor, rows: int) -> list[slice]:
    bounds = offsets.long().clamp(0, rows).tolist()
    return list(map(slice, bounds, bounds[1:]))


def _gathered(x: Tensor, gather: Tensor | None) -> Tensor:
    return x if gather is None else F.pad(x, (0, 0, 0, 1))[inside_or_past(gather, len(x))]


def inside_or_past(gather: Tensor, count: int) -> Tensor:
    """`gather`, with `count` in place of every index outside [0, count)."""
    gather = gather.long()
    return gather.where((gather >= 0) & (gather < count), count)
