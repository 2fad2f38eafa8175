"""Token order to expert order, with no padding."""

from torch import Tensor

from ._checks import check
from ._layout import plain_layout
from ._move import COPYABLE, to_experts


def gather(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int) -> Tensor:
    """Copy each token to its K rows: `out[p] = x[indices[p] // top_k]`, [T * K, H]. Differentiable in `x`.

    Under autocast, a float `x` other than fp64 is first cast to the autocast dtype.

    Args:
        x: The tokens [T, H], with any strides.
        indices: The slots in expert order, [T * K]: each of `range(T * K)` once.
        bin_ids: The expert of each of those, [T * K].
        bins: Where each expert's run of `indices` ends, [E].
        top_k: K.
    """
    check("x", x, ("T", "H"), COPYABLE)
    return to_experts(x, plain_layout(x, indices, bin_ids, bins, top_k))


class GatherOp:
    """For callers of MegaBlocks' autograd class."""

    apply = staticmethod(gather)
