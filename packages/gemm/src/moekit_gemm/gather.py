"""Where a gathered row comes from, for both families of kernels."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Gather(NamedTuple):
    """Row r of a product is `x[slots[r] // top_k]`, or zeros if x has no such row. `slots` is contiguous."""

    slots: Tensor
    top_k: int = 1


@triton.jit
def slots_of(rows: tl.tensor, end: tl.tensor, slots: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The slot of each row, of `count` slots. It is -1 for rows from `end` on, and for a slot that does not exist."""
    return existing(read_slots(rows, end, slots), count)


@triton.jit
def read_slots(rows: tl.tensor, end: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """The half of `slots_of` that a loop can start early. Without `slots`, each row is its own."""
    return tl.where(rows < end, rows, -1) if slots is None else tl.load(slots + rows, rows < end, other=-1)


@triton.jit
def existing(slot: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.where(slot < count, tl.maximum(slot, -1), -1).to(tl.int32)


@triton.jit
def tokens_of(slot: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    return tl.where(slot >= 0, (slot.to(tl.uint32) // TOP_K).to(tl.int32), -1)
