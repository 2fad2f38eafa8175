"""Token order to expert order, with padding after each expert's rows."""

from torch import Tensor

from ._checks import check
from ._layout import padded_layout
from ._move import COPYABLE, to_experts


def padded_gather(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, padded_bins: Tensor, top_k: int) -> Tensor:
    """As `gather`, but expert e's rows end at `padded_bins[e]`, and those that it leaves over are zero.

    Returns [padded_bins[-1], H], and waits for the device to learn that size.
    """
    check("x", x, ("T", "H"), COPYABLE)
    return to_experts(x, padded_layout(x, indices, bin_ids, bins, padded_bins, top_k))


class PaddedGatherOp:
    """For callers of MegaBlocks' autograd class."""

    apply = staticmethod(padded_gather)
