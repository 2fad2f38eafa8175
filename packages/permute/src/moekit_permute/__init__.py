"""Moves rows between token order and expert order: plain, padded or binned."""

from ._expand import expand_to_fused, expand_to_fused_with_sf

# As in MegaBlocks, each function takes over the name of its module, from which its class can still be imported.
from .binned_gather import BinnedGatherOp, binned_gather
from .binned_scatter import BinnedScatterOp, binned_scatter
from .gather import GatherOp, gather
from .padded_gather import PaddedGatherOp, padded_gather
from .padded_scatter import PaddedScatterOp, padded_scatter
from .scatter import ScatterOp, scatter

__all__ = [
    "BinnedGatherOp",
    "BinnedScatterOp",
    "GatherOp",
    "PaddedGatherOp",
    "PaddedScatterOp",
    "ScatterOp",
    "binned_gather",
    "binned_scatter",
    "expand_to_fused",
    "expand_to_fused_with_sf",
    "gather",
    "padded_gather",
    "padded_scatter",
    "scatter",
]
