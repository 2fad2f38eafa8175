"""Sorting and searching within a program, and the powers of two to which Triton's tensors are held."""

import triton
import triton.language as tl

from ._runtime import next_power_of_2

padded = triton.constexpr_function(next_power_of_2)


@triton.constexpr_function
def log2(n: int) -> int:
    return n.bit_length() - 1


@triton.jit
def bitonic_sort(keys: tl.tensor) -> tl.tensor:
    """Sort small integers along the last axis. `tl.sort` would do, but the interpreter runs it element by element."""
    SIZE: tl.constexpr = keys.shape[-1]
    place = tl.arange(0, SIZE)
    for run in tl.static_range(1, log2(SIZE) + 1):
        for bit in tl.static_range(run - 1, -1, -1):
            pairs = tl.reshape(keys, [keys.numel >> (bit + 1), 2, 1 << bit])
            partner = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, keys.shape)
            takes_smaller = ((place >> run) & 1) == ((place >> bit) & 1)
            keys = tl.where(takes_smaller, tl.minimum(keys, partner), tl.maximum(keys, partner))
    return keys


@triton.jit
def find_run(ends: tl.tensor, index: tl.tensor) -> tl.tuple:
    """By bisection of the runs' `ends`: the run that holds each index, where it starts, and whether any does."""
    run, start = tl.zeros_like(index), tl.zeros_like(index)
    for bit in tl.static_range(log2(ends.shape[0]) - 1, -1, -1):
        end = tl.gather(ends, run + (1 << bit) - 1, 0)
        run, start = tl.where(end <= index, run + (1 << bit), run), tl.where(end <= index, end, start)
    return run, start, index < tl.max(ends)
