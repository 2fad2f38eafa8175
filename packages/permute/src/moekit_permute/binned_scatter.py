"""Expert order to token order, with the same number of rows for every expert."""

from torch import Tensor

from ._checks import check
from ._layout import binned_layout
from ._move import to_tokens
from ._rows import SUMMABLE


def binned_scatter(x: Tensor, indices: Tensor, weights: Tensor | None, bins: Tensor, top_k: int) -> Tensor:
    """As `scatter`, for `x` [E, bin_size, H] laid out as `binned_gather` does.

    A dropped slot adds nothing and its weight gets zero gradient; the token's other weights are not renormalised.
    """
    check("x", x, ("E", "bin_size", "H"), SUMMABLE)
    layout = binned_layout(x, indices, bins, x.shape[1], top_k)
    check("bins", bins, x.shape[:1])
    return to_tokens(x.flatten(0, 1), weights, layout)


class BinnedScatterOp:
    """For callers of MegaBlocks' autograd class."""

    apply = staticmethod(binned_scatter)
