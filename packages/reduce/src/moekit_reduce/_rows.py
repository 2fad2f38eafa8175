"""The two ways in which rows move: summed into their token, and copied out of it.

Both are driven by token, through `row_of_slot` [T, K], so that every input is read once. A slot is filled if its row
lies in [0, L); the others are skipped. moekit-permute links to this file, so that it is written once.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._checks import FLOATS, check_int
from ._launch import launch, launches_overlap, wait_for_inputs
from ._replay import empty, replayed
from ._row_pieces import (
    LANES,
    as_bytes,
    at,
    copy_token,
    count_rows,
    encode_e4m3,
    filled_slots,
    load_weight,
    padding_rows,
    pick,
    strided,
    widen,
    within,
    zero_rows,
)
from ._row_reference import copy_rows_reference, sum_rows_reference
from ._runtime import cdiv, next_power_of_2, target
from ._trace import traceable

SUMMABLE = (*FLOATS, torch.float64)
MAX_CHOICES = 4096  # a program holds all of a token's slots in registers


class Tile(NamedTuple):
    """What a program holds at once: so many columns, of `depth` rows."""

    columns: int
    depth: int
    warps: int

    def constants(self, K: int) -> dict[str, Any]:
        slots = max(next_power_of_2(K), LANES.value)
        return {"COLUMNS": self.columns, "DEPTH": self.depth, "SLOTS": slots, "num_warps": self.warps}


def few_tokens_tile(K: int) -> Tile:
    """For too few to keep memory busy: what counts is how often a program waits for it."""
    return Tile(256, depth=8, warps=1) if K <= 8 else Tile(128, depth=16, warps=1)


@functools.cache
def sum_tile(H: int, itemsize: int) -> Tile:
    """A thread takes 64 bytes of two rows, so that memory is busy even if only one slot is filled."""
    most = 512 if H % 16 else 1024  # at other widths each element is loaded alone, into a register of its own
    columns = min(max(next_power_of_2(H), 256), most)
    return Tile(columns, depth=2, warps=cdiv(columns * itemsize, 2048))


@functools.cache
def copy_tile(H: int, itemsize: int, dot: bool) -> Tile:
    """Dot products load rows, as a sum does. Nothing waits for a store, so a plain copy is wide and not deep."""
    size = min(max(next_power_of_2(H * itemsize), 2048), 8192)
    return sum_tile(H, itemsize) if dot else Tile(size // itemsize, depth=1, warps=size // 2048)


def check_slots(T: int, K: int) -> None:
    """Within these limits a grid has fewer than 2**31 programs, and a kernel compiles in reasonable time."""
    check_int("K, the slots of a token,", K, 0, MAX_CHOICES)
    check_int("the number of slots", T * max(K, 1), 0)


@triton.jit(do_not_specialize=["T", "K", "L"])
def _sum_rows_kernel(
    y: tl.tuple,
    row_of_slot: tl.tuple,
    weights: tl.tuple,
    out: tl.tuple,
    row_scales: tl.tensor,
    scale: tl.tensor,
    T: tl.tensor,
    K: tl.tensor,
    L: tl.tensor,
    H: tl.tensor,
    ROUND_PRODUCTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    wait_for_inputs()
    dtype: tl.constexpr = y[0].dtype.element_ty
    tiles = tl.cdiv(H, COLUMNS)
    token = tl.program_id(0) // tiles
    columns = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    # A thread stores the columns that it loaded, 16 bytes at a time, even if a narrower output would allow it more.
    columns = tl.max_contiguous(columns, 128 // dtype.primitive_bitwidth)
    rows, ranks, count = filled_slots(row_of_slot, T, K, L, token, SLOTS)

    total = widen(tl.zeros([COLUMNS], dtype))
    for first in range(0, count, DEPTH):
        loaded: tl.tuple = ()
        for i in tl.static_range(DEPTH):
            row = pick(rows, ranks, first + i)
            values = tl.load(at(y, row, columns), mask=within(columns, H, row >= 0))
            row_scale = 1.0 if row_scales is None else tl.load(row_scales + row, mask=row >= 0)
            loaded += ((row, values, load_weight(weights, token, ranks, first + i), row_scale),)
        tl.debug_barrier()  # keeps the loads in flight together: ptxas would move each down to its use
        for i in tl.static_range(DEPTH):
            row, values, weight, row_scale = loaded[i]
            if row >= 0:
                factor = weight.to(total.dtype) * row_scale
                if ROUND_PRODUCTS and weight.dtype == dtype and dtype.primitive_bitwidth == 16:
                    total += values * weight  # no cast, which is slow enough to hold memory up
                elif ROUND_PRODUCTS:  # as an FMA with zero, because a plain product could be fused into the sum
                    total += tl.fma(widen(values), factor, tl.zeros_like(total)).to(dtype)
                else:
                    total = tl.fma(widen(values), factor, total)

    if scale is not None:
        total *= tl.load(scale)
    if out[0].dtype.element_ty == tl.uint8:  # e4m3, on a card without the cast
        total = encode_e4m3(total)
    tl.store(at(out, token, columns), total, mask=columns < H)


@triton.jit(do_not_specialize=["T", "K", "L"])
def _copy_rows_kernel(
    x: tl.tuple,
    row_of_slot: tl.tuple,
    out: tl.tuple,
    weights: tl.tuple,
    y: tl.tuple,
    dots: tl.tuple,
    owners: tl.tensor,
    T: tl.tensor,
    K: tl.tensor,
    L: tl.tensor,
    H: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    if launches_overlap():  # the kernel before, which finds the rows, leaves memory idle: start bringing x into L2
        columns = tl.arange(0, COLUMNS)
        tl.load(at(x, token, columns), mask=within(columns, H, token < tl.minimum(T, 2**22 // COLUMNS)), volatile=True)
    wait_for_inputs()
    slots = filled_slots(row_of_slot, T, K, L, token, SLOTS)
    if owners is not None:
        zero_rows(out, padding_rows(owners, L), H, COLUMNS)
    products = copy_token(x, out, weights, y, slots, H, COLUMNS, DEPTH)
    if dots is not None:
        choices = tl.arange(0, SLOTS)
        tl.store(at(dots, token, choices), products, mask=within(choices, K, token < T))


def sum_rows(
    y: Tensor,
    row_of_slot: Tensor,
    weights: Tensor | None,
    out: Tensor,
    row_scales: Tensor | None = None,
    scale: Tensor | None = None,
    round_products: bool = False,
) -> Tensor:
    """`out[t] = scale * sum(weights[t, k] * row_scales[row] * y[row])` over the filled slots, in the order of k.

    Each term joins the fp32 sum by an FMA, or, with `round_products`, after being rounded to `y`'s dtype.
    """
    (T, K), (L, H), device = row_of_slot.shape, y.shape, y.device
    card = target(device)
    if card.family == "reference":
        return sum_rows_reference(y, row_of_slot, weights, out, row_scales, scale, round_products)
    tile = sum_tile(H, y.itemsize) if T * H > 2**19 else few_tokens_tile(K)
    destination = as_bytes(out) if out.itemsize == 1 and not _casts_to_e4m3(card.hardware) else out
    matrices = strided(y), strided(row_of_slot), strided(weights), strided(destination)
    arguments = *matrices, row_scales, scale, T, K, L, H
    programs = T * cdiv(H, tile.columns)
    launch(_sum_rows_kernel, programs, device, *arguments, ROUND_PRODUCTS=round_products, **tile.constants(K))
    return out


def _casts_to_e4m3(arch: str) -> bool:
    """Whether Triton's cast serves. Before sm_89 there is none, and on sm_89 it rounds twice, by way of fp16."""
    return arch.startswith("sm_") and int(arch[3:]) >= 90


def copy_rows(
    x: Tensor,
    row_of_slot: Tensor,
    owners: Tensor | None,
    out: Tensor | None,
    weights: Tensor | None = None,
    y: Tensor | None = None,
    dots: Tensor | None = None,
) -> None:
    """For each filled slot, `out[row] = weights[t, k] * x[t]` and `dots[t, k] = <x[t], y[row]>`; either may be omitted.

    `owners` [L], contiguous, is negative at the rows of `out` that no slot names, which become zero. It is None if
    there are no such rows. The dot product of an empty slot is zero.
    """
    card = target(x.device)
    if card.family == "reference":
        return copy_rows_reference(x, row_of_slot, out, weights, y, dots)
    (T, K), L, H = row_of_slot.shape, count_rows(out, y), x.shape[1]
    constants = copy_tile(H, x.itemsize, dot=dots is not None).constants(K)
    if dots is not None:
        constants |= card.register_limit(128)
    matrices = map(strided, (as_bytes(x), row_of_slot, out if out is None else as_bytes(out), weights, y, dots))
    launch(_copy_rows_kernel, copy_programs(T, L), x.device, *matrices, owners, T, K, L, H, **constants)


def copy_programs(T: int, L: int) -> int:
    """One for each token, and more if that leaves rows that `padding_rows` would not reach."""
    return max(T, cdiv(L, LANES.value))


def _fake_gradients(dout: Tensor, _: Any, owners: Any, weights: Any, y: Any, L: int | None) -> tuple[Any, Any]:
    dy = None if L is None else dout.new_empty(L, dout.shape[1])
    return dy, None if y is None or weights is None else weights.new_empty(weights.shape)


@traceable(_fake_gradients)
@replayed
def sum_rows_backward(
    dout: Tensor, row_of_slot: Tensor, owners: Tensor | None, weights: Tensor | None, y: Tensor | None, L: int | None
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of a weighted sum, in one pass: the rows' if their count `L` is given, the weights' if `y` is."""
    dy = None if L is None else empty(dout, L, dout.shape[1])
    dweights = None if y is None or weights is None else empty(weights, *weights.shape)
    copy_rows(dout, row_of_slot, owners, dy, weights, y, dweights)
    return dy, dweights
