"""From router logits to weights, expert ids, and the plan that groups a batch's slots by expert."""

from ._megablocks import exclusive_cumsum, histogram, inclusive_cumsum, round_up, sort
from ._plan import plan
from ._route import route, top_k
from ._router import MAX_EXPERTS
from ._sort import Plan
from ._tile_kernels import FusedMapping, get_fused_mapping
from ._triton_bench import ExptData, GatherIndx, RoutingData, ScatterIndx, compute_metadata, routing, routing_torch

__all__ = [
    "MAX_EXPERTS",
    "ExptData",
    "FusedMapping",
    "GatherIndx",
    "Plan",
    "RoutingData",
    "ScatterIndx",
    "compute_metadata",
    "exclusive_cumsum",
    "get_fused_mapping",
    "histogram",
    "inclusive_cumsum",
    "plan",
    "round_up",
    "route",
    "routing",
    "routing_torch",
    "sort",
    "top_k",
]
