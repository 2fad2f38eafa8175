"""The routing interface of `triton_bench`, later `triton_kernels`."""

from dataclasses import dataclass

from torch import Tensor

from ._checks import FLOATS, INDICES, check, check_int
from ._metadata import bound_tiles, metadata
from ._route import Options, run, run_reference
from ._router import checked_router
from ._sort import Plan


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
        """The most tiles that `n_rows` can need."""
        return bound_tiles(n_rows, block_m, self.n_expts_tot)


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


def compute_metadata(routing_data: RoutingData, n_rows: int, block_m: int) -> ExptData:
    """Cut each expert's rows, `n_rows` at most in all, into tiles of `block_m`."""
    if routing_data.expt_hist is None:
        return ExptData(None, None, None, None, None)
    E = routing_data.n_expts_tot
    buffer = metadata(routing_data.expt_hist, E, n_rows, block_m)
    hist, offs, first_tiles, blocks = buffer.split_with_sizes((E, E + 1, E + 1, buffer.shape[0] - 3 * E - 2))
    return ExptData(hist, offs, first_tiles[-1], blocks, buffer)
