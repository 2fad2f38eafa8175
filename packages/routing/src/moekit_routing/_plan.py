"""From the expert of each slot to rows in expert order."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ._checks import INDICES, check, check_int
from ._replay import replayed
from ._router import MAX_EXPERTS
from ._runtime import has_kernels
from ._sort import Plan, counting_sort, plan_shapes
from ._trace import traceable


def plan_reference(ids: Tensor, num_experts: int) -> Plan:
    expert = ids.flatten().long()
    routed = (expert >= 0) & (expert < num_experts)
    expert = expert.where(routed, num_experts)
    counts = expert.bincount(minlength=num_experts + 1)[:num_experts]
    order = expert.argsort(stable=True)
    return Plan(
        counts=counts.int(),
        offsets=F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0)),
        slot_of_row=order.where(routed[order], -1).int(),
        row_of_slot=order.argsort().where(routed, -1).int().view(ids.shape),
    )


def plan(ids: Tensor, num_experts: int) -> Plan:
    """Sort the slots of `ids` (int16, int32 or int64, of any shape) by expert, keeping their order within each.

    A slot is a flat index into `ids`. One whose id is outside [0, num_experts) is in no row.
    """
    return _plan(ids, num_experts)


def fake_plan(ids: Tensor, E: int) -> Plan:
    return Plan(*[ids.new_empty(shape, dtype=torch.int32) for shape in plan_shapes(ids, E)])


@traceable(fake_plan)
@replayed
def _plan(ids: Tensor, num_experts: int) -> Plan:
    check("ids", ids, dtypes=INDICES)
    check_int("the number of ids", ids.numel(), 0)
    num_experts = check_int("num_experts", num_experts, 1, MAX_EXPERTS)
    if not has_kernels(ids):
        return plan_reference(ids, num_experts)
    return counting_sort(ids.contiguous(), num_experts)
