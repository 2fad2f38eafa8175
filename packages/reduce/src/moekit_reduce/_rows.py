"""The two ways in which rows move: summed into their token, and copied out of it.

Both are driven by token, through `row_of_slot` [T, K], so that every input is read once. A slot is filled if its row
lies in [0, L); the others are skipped. moekit-permute links to this file, so that it is written once.

Kernels take each matrix as a tuple of its pointer and its two strides.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._launch import launch, launches_overlap, wait_for_inputs
from ._replay import empty, replayed
from ._runtime import FLOATS, cdiv, check_int, next_power_of_2, target
from ._trace import traceable

SUMMABLE = (*FLOATS, torch.float64)
MAX_CHOICES = 4096  # a program holds all of a token's slots in registers

# A list of this length has an entry in each lane of a warp, so that picking one takes a single instruction.
LANES = tl.constexpr(32)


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


def strided(matrix: Tensor | None) -> tuple[Any, ...] | None:
    """`matrix` as kernels take it."""
    return None if matrix is None else (matrix, *matrix.stride())


def as_bytes(matrix: Tensor) -> Tensor:
    """FP8 as plain bytes: on some cards Triton refuses even a pointer to it."""
    return matrix.view(torch.uint8) if matrix.itemsize == 1 else matrix


# References


def is_filled(row_of_slot: Tensor, L: int) -> Tensor:
    return (row_of_slot >= 0) & (row_of_slot.long() < L)


def owners_reference(row_of_slot: Tensor, L: int) -> Tensor:
    """The token of each row, or -1."""
    filled = is_filled(row_of_slot, L)
    owners = row_of_slot.new_full((L,), -1, dtype=torch.int32)
    return owners.index_put((row_of_slot[filled].long(),), filled.nonzero()[:, 0].int())


@torch.no_grad()
def sum_rows_reference(
    y: Tensor,
    row_of_slot: Tensor,
    weights: Tensor | None,
    out: Tensor,
    row_scales: Tensor | None = None,
    scale: Tensor | None = None,
    round_products: bool = False,
) -> Tensor:
    wide = torch.promote_types(y.dtype, torch.float32)
    total = y.new_zeros(out.shape, dtype=wide)
    for k, filled in enumerate(is_filled(row_of_slot, len(y)).T):
        rows = row_of_slot[filled, k].long()
        factors = total.new_ones(len(rows)) if weights is None else weights[filled, k].to(wide)
        if row_scales is not None:
            factors = factors * row_scales[rows]
        products = y[rows].double() * factors[:, None]  # exact, as inside an fp32 FMA
        if round_products:
            products = products.to(wide).to(y.dtype)
        total[filled] = (total[filled] + products).to(wide)
    if scale is not None:
        total *= scale
    return out.copy_(total.clamp(-448, 448) if out.dtype == torch.float8_e4m3fn else total)


@torch.no_grad()
def copy_rows_reference(
    x: Tensor,
    row_of_slot: Tensor,
    out: Tensor | None,
    weights: Tensor | None = None,
    y: Tensor | None = None,
    dots: Tensor | None = None,
) -> None:
    filled = is_filled(row_of_slot, _count_rows(out, y))
    rows, values = row_of_slot[filled].long(), as_bytes(x)[filled.nonzero()[:, 0]]
    if weights is not None:
        values = values.to(torch.promote_types(x.dtype, torch.float32))
        if y is not None and dots is not None:
            dots.zero_()[filled] = (values * y[rows]).sum(1).to(dots.dtype)
        values = (values * weights[filled][:, None].to(values.dtype)).to(x.dtype)
    if out is not None:
        as_bytes(out).zero_()[rows] = values


# Pieces of kernels


@triton.jit
def at(matrix: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return matrix[0] + row.to(tl.int64) * matrix[1] + column.to(tl.int64) * matrix[2]


@triton.jit
def _within(columns: tl.tensor, width: tl.tensor, row_exists: tl.tensor) -> tl.tensor:
    return columns < tl.where(row_exists, width, 0)


@triton.jit
def _widen(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)


@triton.jit
def _select(rows: tl.tensor, chosen: tl.tensor) -> tl.tuple:
    """A selection of `rows`: all of them, each one's rank among the chosen (or -1), and how many are chosen."""
    ones = chosen.to(tl.int32)
    return rows, tl.where(chosen, tl.cumsum(ones, 0) - 1, -1), tl.sum(ones, 0)


@triton.jit
def _pick(values: tl.tensor, ranks: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The value with this rank, or -1 if the selection is not that long."""
    return tl.max(tl.where(ranks == rank, values, -1), 0)


@triton.jit
def filled_slots(
    row_of_slot: tl.tuple, T: tl.tensor, K: tl.tensor, L: tl.tensor, token: tl.tensor, SLOTS: tl.constexpr
) -> tl.tuple:
    """Selects the token's rows. Loops visit only these, so an empty slot costs neither registers nor arithmetic."""
    choices = tl.arange(0, SLOTS)
    rows = tl.load(at(row_of_slot, token, choices), mask=_within(choices, K, token < T), other=-1)
    return _select(rows.to(L.dtype), (rows >= 0) & (rows < L))


@triton.jit
def padding_rows(owners: tl.tensor, L: tl.tensor) -> tl.tuple:
    """Selects this program's share of the padding. Rows are dealt out in turn, since padding comes in long runs."""
    rows = tl.program_id(0) + tl.arange(0, LANES).to(tl.int64) * tl.num_programs(0)
    return _select(rows.to(L.dtype), tl.load(owners + rows, mask=rows < L, other=0) < 0)


@triton.jit
def zero_rows(out: tl.tuple, selection: tl.tuple, H: tl.tensor, COLUMNS: tl.constexpr) -> None:
    rows, ranks, count = selection
    for rank in range(count):
        row = _pick(rows, ranks, rank)
        for start in range(0, H, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            tl.store(at(out, row, columns), 0, mask=columns < H)


@triton.jit
def copy_token(
    x: tl.tuple,
    out: tl.tuple,
    weights: tl.tuple,
    y: tl.tuple,
    slots: tl.tuple,
    H: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Writes this program's token to its rows of `out`, and returns its dot product with each of its rows of `y`.

    Any of `out`, `weights` and `y` may be None.
    """
    token = tl.program_id(0)
    rows, ranks, count = slots
    dots = tl.zeros(ranks.shape, tl.float64 if x[0].dtype.element_ty == tl.float64 else tl.float32)
    for start in range(0, H, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values = tl.load(at(x, token, columns), mask=_within(columns, H, count > 0), other=0)
        for first in range(0, count, DEPTH):
            loaded: tl.tuple = ()
            for i in tl.static_range(DEPTH):
                row = _pick(rows, ranks, first + i)
                mask = _within(columns, H, row >= 0)
                partner = values if y is None else tl.load(at(y, row, columns), mask=mask, other=0)
                loaded += ((row, mask, partner, _load_weight(weights, token, ranks, first + i)),)
            for i in tl.static_range(DEPTH):
                row, mask, partner, weight = loaded[i]
                if out is not None:
                    result = values if weights is None else _widen(values) * weight.to(dots.dtype)
                    tl.store(at(out, row, columns), result, mask=mask, eviction_policy="evict_first")
                if y is not None:
                    dots += tl.where(ranks == first + i, tl.sum(_widen(values) * _widen(partner), 0), 0)
    return dots


@triton.jit
def _load_weight(weights: tl.tuple, token: tl.tensor, ranks: tl.tensor, rank: tl.tensor) -> tl.tensor:
    if weights is None:
        weight = tl.full((), 1, tl.float32)
    else:
        k = _pick(tl.arange(0, ranks.shape[0]), ranks, rank)
        weight = tl.load(at(weights, token, k), mask=k >= 0)
    return weight


@triton.jit
def _encode_e4m3(values: tl.tensor) -> tl.tensor:
    """The bytes of fp32 `values` as e4m3, rounded to nearest even and saturated."""
    size = tl.minimum(tl.abs(values), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # fp32 steps by 2**-9 there, as these do
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(values == values, sign | tl.where(size < 2.0**-6, subnormal, normal), 0x7F).to(tl.uint8)


# Kernels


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

    total = _widen(tl.zeros([COLUMNS], dtype))
    for first in range(0, count, DEPTH):
        loaded: tl.tuple = ()
        for i in tl.static_range(DEPTH):
            row = _pick(rows, ranks, first + i)
            values = tl.load(at(y, row, columns), mask=_within(columns, H, row >= 0))
            row_scale = 1.0 if row_scales is None else tl.load(row_scales + row, mask=row >= 0)
            loaded += ((row, values, _load_weight(weights, token, ranks, first + i), row_scale),)
        tl.debug_barrier()  # keeps the loads in flight together: ptxas would move each down to its use
        for i in tl.static_range(DEPTH):
            row, values, weight, row_scale = loaded[i]
            if row >= 0:
                factor = weight.to(total.dtype) * row_scale
                if ROUND_PRODUCTS and weight.dtype == dtype and dtype.primitive_bitwidth == 16:
                    total += values * weight  # no cast, which is slow enough to hold memory up
                elif ROUND_PRODUCTS:  # as an FMA with zero, because a plain product could be fused into the sum
                    total += tl.fma(_widen(values), factor, tl.zeros_like(total)).to(dtype)
                else:
                    total = tl.fma(_widen(values), factor, total)

    if scale is not None:
        total *= tl.load(scale)
    if out[0].dtype.element_ty == tl.uint8:  # e4m3, on a card without the cast
        total = _encode_e4m3(total)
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
        tl.load(at(x, token, columns), mask=_within(columns, H, token < tl.minimum(T, 2**22 // COLUMNS)), volatile=True)
    wait_for_inputs()
    slots = filled_slots(row_of_slot, T, K, L, token, SLOTS)
    if owners is not None:
        zero_rows(out, padding_rows(owners, L), H, COLUMNS)
    products = copy_token(x, out, weights, y, slots, H, COLUMNS, DEPTH)
    if dots is not None:
        choices = tl.arange(0, SLOTS)
        tl.store(at(dots, token, choices), products, mask=_within(choices, K, token < T))


# Launchers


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
    family, arch, *_ = target(device)
    if family == "reference":
        return sum_rows_reference(y, row_of_slot, weights, out, row_scales, scale, round_products)
    tile = sum_tile(H, y.itemsize) if T * H > 2**19 else few_tokens_tile(K)
    destination = as_bytes(out) if out.itemsize == 1 and not _casts_to_e4m3(arch) else out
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
    family, arch, *_ = target(x.device)
    if family == "reference":
        return copy_rows_reference(x, row_of_slot, out, weights, y, dots)
    (T, K), L, H = row_of_slot.shape, _count_rows(out, y), x.shape[1]
    constants = copy_tile(H, x.itemsize, dot=dots is not None).constants(K)
    if dots is not None and arch.startswith("sm_"):
        constants["maxnreg"] = 128  # with no stated limit, ptxas spills a few registers to fit one more block
    matrices = map(strided, (as_bytes(x), row_of_slot, out if out is None else as_bytes(out), weights, y, dots))
    launch(_copy_rows_kernel, copy_programs(T, L), x.device, *matrices, owners, T, K, L, H, **constants)


def copy_programs(T: int, L: int) -> int:
    """One for each token, and more if that leaves rows that `padding_rows` would not reach."""
    return max(T, cdiv(L, LANES.value))


def _count_rows(*matrices: Tensor | None) -> int:
    return next(matrix.shape[0] for matrix in matrices if matrix is not None)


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
