"""The routing interface of `triton_bench`, later `triton_kernels`."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from ._checks import MAX_EXPERTS
from ._launch import launch, wait_for_inputs
from ._replay import empty, replayed
from ._route import Options, run, run_reference
from ._router import checked_router
from ._runtime import FLOATS, INDICES, cdiv, check, check_int, has_kernels
from ._search import find_run
from ._sort import Plan
from ._tiles import bins
from ._trace import traceable


@dataclass
class GatherIndx:
    src_indx: Tensor  # [N] slot of each row
    dst_indx: Tensor  # [N] row of each slot


@dataclass
class ScatterIndx:
    src_indx: Tensor  # [N] row of each slot
    dst_indx: Tensor  # [N] slot of each row


@dataclass
class RoutingData:
    gate_scal: Tensor  # [N] weight of each row
    expt_hist: Tensor | None  # [E] rows of each expert
    n_expts_tot: int  # E
    n_expts_act: int  # K
    expected_tokens_per_expt: int | None = None

    def n_blocks(self, n_rows: int, block_m: int) -> int:
        """The most tiles that `n_rows` can need: every expert but one has a single row."""
        return _most_tiles(n_rows, block_m, self.n_expts_tot)


@dataclass
class ExptData:
    """The tiles of a grouped GEMM. The first four are views of `buffer`."""

    hist: Tensor | None  # [E] rows of each expert
    offs: Tensor | None  # [E + 1] first row of each expert
    offs_sum: Tensor | None  # [] tiles in all
    blocks: Tensor | None  # for each tile, (its number within its expert << 16) + the expert; then -1
    buffer: Tensor | None  # hist, offs, the first tile of each expert [E + 1], blocks


Routing = tuple[RoutingData, GatherIndx, ScatterIndx]


def _options(logits: Tensor, k: int, expt_indx: Tensor | None, sm_first: bool) -> Options:
    check("logits", logits, ("T", "E"), FLOATS)
    T, E = logits.shape
    k = check_int("n_expts_act", k, 1, E)
    if expt_indx is not None:
        check("expt_indx", expt_indx, (T, k), INDICES, logits.device)
    return E, k, "softmax", not sm_first, 1.0, 1, 1, "top2", True  # the last puts choices in order of id


def _records(gates: Tensor, ids: Tensor, plan: Plan) -> Routing:
    slots, rows = plan.slot_of_row, plan.row_of_slot.view(-1)
    data = RoutingData(gates, plan.counts, plan.counts.shape[0], ids.shape[1])
    return data, GatherIndx(slots, rows), ScatterIndx(rows, slots)


def routing(logits: Tensor, n_expts_act: int, expt_indx: Tensor | None = None, *, sm_first: bool = False) -> Routing:
    """`route`, with a token's choices in order of id, and the weights in row order and in the dtype of `logits` [T, E].

    Weights are a softmax over the chosen logits, or with `sm_first` over all E, and have a gradient. `expt_indx`
    [T, K] replaces the choice and keeps its own order; an id outside [0, E) is in no row, and unused rows weigh 0.
    """
    return _records(*run(logits, _options(logits, n_expts_act, expt_indx, sm_first), None, expt_indx, "by_row"))


def routing_torch(
    logits: Tensor, n_expts_act: int, expt_indx: Tensor | None = None, *, sm_first: bool = False
) -> Routing:
    """`routing` in plain PyTorch, on any device."""
    router = checked_router(*_options(logits, n_expts_act, expt_indx, sm_first))
    return _records(*run_reference(logits, router, None, expt_indx, "by_row"))


def metadata_reference(counts: Tensor, most_tiles: int, block_m: int) -> Tensor:
    tiles = (counts + block_m - 1) // block_m
    blocks = [(b << 16) + e for e, n in enumerate(tiles.tolist()) for b in range(n)] + [-1] * most_tiles
    totals = [F.pad(sizes.cumsum(0), (1, 0)) for sizes in (counts, tiles)]
    return torch.cat([counts, *totals, torch.tensor(blocks[:most_tiles], dtype=torch.int32)]).int()


@triton.jit(do_not_specialize=["most_tiles"])
def _metadata_kernel(
    hist: tl.tensor,
    buffer: tl.tensor,
    most_tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
    E: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    e = tl.arange(0, BINS)
    counts = tl.load(hist + e, mask=e < E, other=0).to(tl.int32)
    ends = tl.cumsum(tl.cdiv(counts, BLOCK_M), 0)
    tile = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert, first, inside = find_run(ends, tile)
    tl.store(buffer + 3 * E + 2 + tile, tl.where(inside, ((tile - first) << 16) + expert, -1), mask=tile < most_tiles)
    if tl.program_id(0) == 0:
        tl.store(buffer + e, counts, mask=e < E)
        tl.store(buffer + E, 0)
        tl.store(buffer + E + 1 + e, tl.cumsum(counts, 0), mask=e < E)
        tl.store(buffer + 2 * E + 1, 0)
        tl.store(buffer + 2 * E + 2 + e, ends, mask=e < E)


def _fake_metadata(counts: Tensor, E: int, n_rows: int, block_m: int) -> Tensor:
    return counts.new_empty(3 * E + 2 + _most_tiles(n_rows, block_m, E), dtype=torch.int32)


@traceable(_fake_metadata)
@replayed
def _metadata(counts: Tensor, E: int, n_rows: int, block_m: int) -> Tensor:
    E = check_int("n_expts_tot", E, 1, MAX_EXPERTS)
    check("expt_hist", counts, (E,), INDICES)
    block_m = check_int("block_m", block_m, 1)
    most_tiles = _most_tiles(check_int("n_rows", n_rows, 0), block_m, E)
    if not has_kernels(counts):
        return metadata_reference(counts, most_tiles, block_m)
    buffer = empty(counts, 3 * E + 2 + most_tiles, dtype=torch.int32)
    programs, args = max(cdiv(most_tiles, 128), 1), (counts.contiguous(), buffer, most_tiles)
    launch(_metadata_kernel, programs, counts.device, *args, BLOCK_M=block_m, E=E, BINS=bins(E), BLOCK=128)
    return buffer


def compute_metadata(routing_data: RoutingData, n_rows: int, block_m: int) -> ExptData:
    """Cut each expert's rows, `n_rows` at most in all, into tiles of `block_m`."""
    if routing_data.expt_hist is None:
        return ExptData(None, None, None, None, None)
    E = routing_data.n_expts_tot
    buffer = _metadata(routing_data.expt_hist, E, n_rows, block_m)
    hist, offs, first_tiles, blocks = buffer.split_with_sizes((E, E + 1, E + 1, buffer.shape[0] - 3 * E - 2))
    return ExptData(hist, offs, first_tiles[-1], blocks, buffer)


def _most_tiles(n_rows: int, block_m: int, E: int) -> int:
    singles = min(n_rows, E - 1)
    return singles + cdiv(n_rows - singles, block_m)
