"""From a place in a layout back to the expert that owns it."""

import triton
import triton.language as tl

from ._bitonic import log2


@triton.jit
def find_run(ends: tl.tensor, index: tl.tensor) -> tl.tuple:
    """By bisection of the runs' `ends`: the run that holds each index, where it starts, and whether any does."""
    run, start = tl.zeros_like(index), tl.zeros_like(index)
    for bit in tl.static_range(log2(ends.shape[0]) - 1, -1, -1):
        end = tl.gather(ends, run + (1 << bit) - 1, 0)
        run, start = tl.where(end <= index, run + (1 << bit), run), tl.where(end <= index, end, start)
    return run, start, index < tl.max(ends)
