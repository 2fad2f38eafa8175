"""The gate's gradient holds `da` in the rows' dtype to save registers, before the slot's weight has shrunk it.

In fp16 that could overflow where no gradient does, so there each row is held in a unit of its own.
"""

import triton
import triton.language as tl


@triton.jit
def row_units(blocks: tl.tuple, like: tl.tensor) -> tl.tensor:
    """For each row of fp32 `blocks`, which lie side by side, what to divide it by before rounding to `like`'s dtype."""
    peak = tl.max(tl.abs(blocks[0]), 1)
    for i in tl.static_range(1, len(blocks)):
        peak = tl.maximum(peak, tl.max(tl.abs(blocks[i]), 1))
    return tl.where(like.dtype.is_fp16(), tl.maximum(peak, 1e-30) * 2.0**-15, 1.0)
