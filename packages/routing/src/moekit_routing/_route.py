"""`top_k` and `route`: their checks, their gradient, and the choice between kernels and reference."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._autograd import first_order, needs_grad, pull_back
from ._checks import FLOATS, INDICES, check, check_int
from ._plan import fake_plan, plan_reference
from ._replay import replayed
from ._router import GroupScore, Router, Score, checked_router, top_k_reference
from ._runtime import has_kernels
from ._sort import Plan
from ._top_k import route_forward, top_k_backward, top_k_forward
from ._trace import traceable

# Weights and ids; those and a plan; or the same with the weights flat, in row order and in the logits' dtype.
Form = Literal["top_k", "route", "by_row"]

Options = tuple[Any, ...]  # the fields of a `Router`, not yet checked


def run_reference(
    logits: Tensor, router: Router, bias: Tensor | None, given: Tensor | None, form: Form
) -> tuple[Any, ...]:
    weights, ids = top_k_reference(logits, router, bias, given)
    if form == "top_k":
        return weights, ids
    plan = plan_reference(ids, router.E)
    if form == "by_row":
        weights = weights.flatten()[plan.slot_of_row].where(plan.slot_of_row >= 0, 0).to(logits.dtype)
    return weights, ids, plan


def _fake_forward(logits: Tensor, options: Options, bias: Any, given: Any, form: Form) -> tuple[Any, ...]:
    E, k = options[:2]
    ids = logits.new_empty((*logits.shape[:-1], k), dtype=torch.int32)
    weights = logits.new_empty(ids.numel()) if form == "by_row" else torch.empty_like(ids, dtype=torch.float32)
    return (weights, ids) if form == "top_k" else (weights, ids, fake_plan(ids, E))


@traceable(_fake_forward)
@replayed
def _forward(
    logits: Tensor, options: Options, bias: Tensor | None, given: Tensor | None, form: Form
) -> tuple[Any, ...]:
    router = checked_router(*options)
    check_int("the number of slots", logits.numel() // router.E * router.k, 0)
    if bias is not None:
        check("bias", bias, (router.E,), FLOATS, logits.device)
        bias = bias.contiguous()
    if given is not None:
        check("ids", given, (*logits.shape[:-1], router.k), INDICES, logits.device)
        given = given.contiguous()
    if not has_kernels(logits):
        return run_reference(logits, router, bias, given, form)
    if form == "top_k":
        return top_k_forward(logits, router, bias, given)
    return route_forward(logits, router, bias, given, by_row=form == "by_row")


@traceable(lambda logits, *_: torch.empty_like(logits))
@replayed
def _backward(
    logits: Tensor, options: Options, ids: Tensor, dweights: Tensor, row_of_slot: Tensor | None, repeats: bool
) -> Tensor:
    router = checked_router(*options)
    if has_kernels(logits):
        return top_k_backward(logits, router, ids, dweights, row_of_slot, repeats)
    form: Form = "top_k" if row_of_slot is None else "by_row"
    return pull_back(lambda z: run_reference(z, router, None, ids, form)[0], logits, dweights)[1]


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, options: Options, bias: Tensor | None, given: Tensor | None, form: Form
    ) -> tuple[Any, ...]:
        outputs = _forward(logits, options, bias, given, form)
        ctx.save_for_backward(logits, outputs[1], outputs[2].row_of_slot if form == "by_row" else None)
        ctx.options, ctx.repeats = options, given is not None
        if not is_compiling():
            ctx.set_materialize_grads(False)  # or the ids get a gradient of zeros, at the cost of a launch
        return outputs

    @staticmethod
    @first_order
    def backward(ctx: Any, dweights: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if dweights is None:
            return (None,) * 5
        logits, ids, row_of_slot = ctx.saved_tensors
        dlogits = _backward(logits, ctx.options, ids, dweights.contiguous(), row_of_slot, ctx.repeats)
        return dlogits, None, None, None, None


def run(logits: Tensor, options: Options, bias: Tensor | None, given: Tensor | None, form: Form) -> tuple[Any, ...]:
    """Autograd sees through the reference, unless that is hidden in an operator for `torch.compile`."""
    forward = _Route.apply if needs_grad(logits) and (is_compiling() or has_kernels(logits)) else _forward
    return forward(logits.contiguous(), options, bias, given, form)


def _count_experts(logits: Tensor) -> int:
    check("logits", logits, dtypes=FLOATS)
    if logits.ndim == 0:
        raise ValueError("logits must have shape [..., E], got []")
    return logits.shape[-1]


def top_k(
    logits: Tensor,
    k: int,
    *,
    score: Score = "softmax",
    normalize: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_score: GroupScore = "top2",
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose k experts for each token of `logits` [..., E]. Returns fp32 weights and int32 ids [..., k], best first.

    Ties go to the lower id and NaN ranks first, so any logits give k distinct ids. Arithmetic is in fp32, and only the
    logits get a gradient.

    Args:
        score: what a logit becomes: its "softmax" over all E, its "sigmoid", or "sqrtsoftplus".
        normalize: divide the chosen scores by their sum. For softmax, that is a softmax over the chosen logits.
        scale: multiplies the weights, last.
        bias: [E], added to the scores for the choice alone.
        groups: cuts the experts into this many equal runs, of which a token may use only its best `top_groups`.
        group_score: ranks a group by the sum of its two best biased scores ("top2"), or by the best ("max").
        ids: [..., k], a choice already made, which is only weighed. An id outside [0, E) becomes -1, with weight 0.
    """
    options = _count_experts(logits), k, score, normalize, scale, groups, top_groups, group_score
    return run(logits, options, bias, ids, "top_k")


def route(
    logits: Tensor,
    k: int,
    *,
    score: Score = "softmax",
    normalize: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_score: GroupScore = "top2",
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor, Plan]:
    """The weights and ids of `top_k`, and the `plan` of those ids, in fewer launches: one, for a small batch."""
    options = _count_experts(logits), k, score, normalize, scale, groups, top_groups, group_score
    return run(logits, options, bias, ids, "route")
