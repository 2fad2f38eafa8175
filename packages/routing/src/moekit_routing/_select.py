"""Picks each token's best experts from a tile [TOKENS, COLUMNS] of their merits."""

import triton
import triton.language as tl

from ._on_chip import bitonic_sort, padded


@triton.jit
def _only(kept: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """`keys`, with all that are not kept ranked last."""
    return tl.where(kept, keys, tl.full([], -(1 << (keys.dtype.primitive_bitwidth - 1)), keys.dtype))


@triton.jit
def _make_keys(merit: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Distinct integers that rank as `merit` does, with NaN first and ties to the lower index.

    The index takes the low bits, which a 16-bit float leaves clear in fp32. An fp32 merit needs a 64-bit key.
    """
    value = merit.to(tl.float32)
    magnitude = tl.where(value != value, 0x7FC00000, value.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    keys = tl.where(value < 0, -magnitude, magnitude)
    if merit.dtype == tl.float32:
        keys = keys.to(tl.int64) << 32
    return keys | (padded(SIZE) - 1 - index)


@triton.jit
def _descend(keys: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """Each token's N largest keys in order, as [TOKENS, padded(N)], and the last of them.

    Less the last key taken, as unsigned numbers, those already taken are small and the rest wrap around to the top in
    the same order. So a round costs one subtraction and one maximum per key, and changes none of them.
    """
    unsigned: tl.constexpr = tl.uint64 if keys.dtype == tl.int64 else tl.uint32
    last = tl.full([keys.shape[0], 1], 1 << (unsigned.primitive_bitwidth - 1), unsigned)  # just above every key
    taken = tl.zeros([keys.shape[0], padded(N)], unsigned)
    for j in tl.range(N, loop_unroll_factor=min(N, 16)):
        last += tl.max(keys.to(unsigned, bitcast=True) - last, 1, keep_dims=True)
        taken = tl.where(tl.arange(0, padded(N))[None, :] == j, last, taken)
    return taken.to(keys.dtype, bitcast=True), last.to(keys.dtype, bitcast=True)


@triton.jit
def _limit_groups(keys: tl.tensor, merit: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """`keys`, with those outside each token's best groups ranked last."""
    grouped = keys.reshape(keys.shape[0], padded(R.groups), R.columns // padded(R.groups))
    least = tl.max(grouped, 2, keep_dims=True)  # of the keys that count towards a group's merit
    if R.group_score == "top2" and R.groups < R.E:
        least = tl.max(_only(grouped < least, grouped), 2, keep_dims=True)
    group_merit = tl.sum(tl.where(grouped >= least, merit.reshape(grouped.shape), 0.0), 2)
    group = tl.arange(0, padded(R.groups))[None, :]
    group_keys = _only(group < R.groups, _make_keys(group_merit, group, R.groups))
    _, cut = _descend(group_keys, R.top_groups)
    return _only((group_keys >= cut)[:, :, None], grouped).reshape(keys.shape)


@triton.jit
def select(merit: tl.tensor, expert: tl.tensor, real: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Ids [TOKENS, padded(k)], of which the first k columns count. `expert` and `real` describe the tile's columns."""
    keys = _only(real, _make_keys(merit, expert, R.E))
    if R.top_groups < R.groups:
        keys = _limit_groups(keys, merit, R)
    best, _ = _descend(keys, R.k)
    ids = ~best.to(tl.int32) & (padded(R.E) - 1)
    if R.ascending:
        ids = bitonic_sort(tl.where(tl.arange(0, padded(R.k))[None, :] < R.k, ids, R.E))
    return ids
