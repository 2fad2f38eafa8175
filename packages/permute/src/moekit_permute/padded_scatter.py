"""Expert order to token order, with padding after each expert's rows."""

from torch import Tensor

from ._checks import check
from ._layout import padded_layout
from ._move import to_tokens
from ._rows import SUMMABLE


def padded_scatter(
    x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, padded_bins: Tensor, top_k: int
) -> Tensor:
    """As `scatter`, for `x` [L, H] laid out as `padded_gather` does. Padding is not read, and gets zero gradient."""
    check("x", x, ("L", "H"), SUMMABLE)
    return to_tokens(x, weights, padded_layout(x, indices, bin_ids, bins, padded_bins, top_k))


class PaddedScatterOp:
    """For callers of MegaBlocks' autograd class."""

    apply = staticmethod(padded_scatter)
