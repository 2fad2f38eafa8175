"""Token order to expert order, with the same number of rows for every expert."""

from torch import Tensor

from ._checks import check
from ._layout import binned_layout
from ._move import COPYABLE, to_experts


def binned_gather(x: Tensor, indices: Tensor, bins: Tensor, bin_size: int, top_k: int) -> Tensor:
    """As `gather`, into [E, bin_size, H]. Each expert keeps its first `bin_size` slots, and unused rows are zero."""
    check("x", x, ("T", "H"), COPYABLE)
    return to_experts(x, binned_layout(x, indices, bins, bin_size, top_k)).view(bins.shape[0], bin_size, x.shape[1])


class BinnedGatherOp:
    """For callers of MegaBlocks' autograd class."""

    apply = staticmethod(binned_gather)
