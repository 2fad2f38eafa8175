"""Expert order to token order, with no padding."""

from torch import Tensor

from ._checks import check
from ._layout import plain_layout
from ._move import to_tokens
from ._rows import SUMMABLE


def scatter(x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, top_k: int) -> Tensor:
    """Sum each token's K rows of `x` [T * K, H], laid out as `gather` does, into [T, H].

    `weights` [T * K] is in slot order, of any float dtype, or None for ones. Each product is formed in fp32 and rounded
    to `x`'s dtype; the products are summed in fp32, in the order of k, and rounded once more. fp64 stays in fp64.

    Differentiable in `x` and `weights`. Under autocast both, unless fp64, are first cast to the autocast dtype.
    """
    check("x", x, ("T * top_k", "H"), SUMMABLE)
    layout = plain_layout(x, indices, bin_ids, bins, top_k)
    check("x", x, (indices.shape[0], "H"))
    return to_tokens(x, weights, layout)


class ScatterOp:
    """For callers of MegaBlocks' autograd class."""

    apply = staticmethod(scatter)
