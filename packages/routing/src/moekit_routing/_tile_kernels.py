"""TileKernels' `get_fused_mapping`: the plan, with each expert's rows padded to an alignment."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._checks import INDICES, check, check_int
from ._launch import launch, wait_for_inputs
from ._on_chip import find_run
from ._plan import plan
from ._replay import empty, replayed
from ._router import MAX_EXPERTS
from ._runtime import cdiv, has_kernels
from ._sort import Plan
from ._tiles import bins
from ._trace import traceable


class FusedMapping(NamedTuple):
    """L positions, grouped by expert. Every tensor is int32, and -1 means none."""

    pos_to_expert: Tensor  # [L]
    pos_to_token: Tensor  # [L]
    pos_to_token_topk: Tensor  # [L] slot of each position
    token_topk_to_pos: Tensor  # [T, K] position of each slot
    expert_start: Tensor  # [E]
    expert_end: Tensor  # [E] after the padding
    num_tokens_per_expert: Tensor  # [E] with the padding
    num_tokens_per_expert_list: list[int]  # the same on the host, if the call read it back


def align_reference(rows: Plan, length: int, alignment: int) -> tuple[Tensor, ...]:
    sizes = (rows.counts + alignment - 1) // alignment * alignment
    ends = sizes.cumsum(0, dtype=torch.int32)
    starts = ends - sizes
    expert = torch.repeat_interleave(rows.counts).long()
    position = torch.arange(len(expert)) + (starts - rows.offsets[:-1])[expert]
    slot, fits = rows.slot_of_row[: len(expert)], position < length
    maps, position_of_slot = sizes.new_full((3, length), -1), torch.full_like(rows.row_of_slot, -1)
    maps[:, position[fits]] = torch.stack([expert.int(), slot // rows.row_of_slot.shape[1], slot])[:, fits]
    position_of_slot.view(-1)[slot[fits]] = position[fits].int()
    starts, ends = starts.clamp(max=length), ends.clamp(max=length)
    return *map(torch.clone, maps), position_of_slot, starts, ends, ends - starts


@triton.jit(do_not_specialize=["length"])
def _align_kernel(
    plan: tl.tuple,
    maps: tl.tuple,
    ranges: tl.tuple,
    length: tl.tensor,
    K: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    E: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills the maps by position, and overwrites each slot's row in the plan with its position."""
    wait_for_inputs()
    e = tl.arange(0, BINS)
    sizes = tl.cdiv(tl.load(plan.counts + e, mask=e < E, other=0), ALIGNMENT) * ALIGNMENT
    ends = tl.cumsum(sizes, 0)
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert, start, inside = find_run(ends, position)
    row = tl.load(plan.offsets + expert, mask=inside, other=0) + (position - start)
    occupied = row < tl.load(plan.offsets + expert + 1, mask=inside, other=0)
    occupied &= inside
    slot, fits = tl.load(plan.slot_of_row + row, mask=occupied, other=-1), position < length
    tl.store(maps[0] + position, tl.where(occupied, expert, -1), mask=fits)
    tl.store(maps[1] + position, tl.where(occupied, slot // K, -1), mask=fits)
    tl.store(maps[2] + position, slot, mask=fits)
    tl.store(plan.row_of_slot + slot, tl.where(fits, position, -1), mask=occupied)
    if tl.program_id(0) == 0:
        starts, ends = tl.minimum(ends - sizes, length), tl.minimum(ends, length)
        tl.store(ranges[0] + e, starts, mask=e < E)
        tl.store(ranges[1] + e, ends, mask=e < E)
        tl.store(ranges[2] + e, ends - starts, mask=e < E)


def _fake_mapping(ids: Tensor, E: int, length: int, *_: int) -> tuple[Tensor, ...]:
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in (length, length, length, ids.shape, E, E, E))


@traceable(_fake_mapping)
@replayed
def _mapping(ids: Tensor, E: int, length: int, enough: int, alignment: int) -> tuple[Tensor, ...]:
    rows = plan(ids, E)
    if not has_kernels(ids):
        return align_reference(rows, length, alignment)
    counts, K = rows.counts, max(ids.shape[1], 1)
    maps, ranges = (tuple(empty(counts, size) for _ in range(3)) for size in (length, E))
    programs, args = cdiv(max(length, enough, 1), 512), (rows, maps, ranges, length)
    launch(_align_kernel, programs, counts.device, *args, K=K, ALIGNMENT=alignment, E=E, BINS=bins(E), BLOCK=512)
    return *maps, rows.row_of_slot, *ranges


def get_fused_mapping(
    topk_idx: Tensor, num_experts: int, num_expanded_tokens: int, alignment: int, force_no_sync: bool = False
) -> FusedMapping:
    """Give each slot of `topk_idx` [T, K] a position, in order of expert and then of slot.

    Each expert's positions are padded to a multiple of `alignment`. An id outside [0, num_experts) gets none.
    `num_expanded_tokens` is L, the number of positions: slots that do not fit are dropped. If it is 0, the call waits
    for the device and makes L exact, or with `force_no_sync` makes L enough for any ids.
    """
    check("topk_idx", topk_idx, ("T", "K"), INDICES)
    num_expanded_tokens = check_int("num_expanded_tokens", num_expanded_tokens, 0)
    alignment = check_int("alignment", alignment, 1)
    num_experts = check_int("num_experts", num_experts, 1, MAX_EXPERTS)
    enough = (topk_idx.numel() + (alignment - 1) * num_experts) // alignment * alignment
    check_int("the number of aligned positions", enough, 0)
    length = num_expanded_tokens or enough
    expert, token, slot, position, starts, ends, sizes = _mapping(topk_idx, num_experts, length, enough, alignment)
    host_sizes = []
    if num_expanded_tokens == 0 and not force_no_sync:
        host_sizes = sizes.tolist()
        length = sum(host_sizes)
        expert, token, slot = expert[:length], token[:length], slot[:length]
    return FusedMapping(expert, token, slot, position, starts, ends, sizes, host_sizes)
