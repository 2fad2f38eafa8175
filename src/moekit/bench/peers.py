"""What a user would run without moekit."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moekit.bench.measure import Call


def torch_top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    scores, ids = logits.topk(k)
    return scores.softmax(-1), ids


def torch_plan(ids: Tensor, E: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Counts, offsets, the slot of each row and the row of each slot, with no host sync."""
    experts, slot_of_row = ids.flatten().sort(stable=True)
    numbers = torch.arange(max(len(experts), E + 1), device=ids.device)
    offsets = torch.searchsorted(experts, numbers[: E + 1], out_int32=True)
    row_of_slot = torch.empty_like(slot_of_row).scatter_(0, slot_of_row, numbers[: len(experts)])
    return offsets.diff(), offsets, slot_of_row, row_of_slot.view_as(ids)


def _torch(x: Tensor, gate_up: nn.Parameter, down: nn.Parameter, ids: Tensor, weights: Tensor) -> Call:
    def forward() -> Tensor:
        _, offsets, slot_of_row, row_of_slot = torch_plan(ids, len(down))
        rows = x.index_select(0, slot_of_row // ids.shape[1])
        gate, up = F.grouped_mm(rows, gate_up.mT, offs=offsets[1:]).chunk(2, dim=-1)
        y = F.grouped_mm(F.silu(gate) * up, down.mT, offs=offsets[1:])
        slots = y.index_select(0, row_of_slot.flatten()).unflatten(0, ids.shape)
        return (slots * weights.to(x.dtype)[..., None]).sum(1)

    return forward


def transformers(
    x: Tensor, gate_up: nn.Parameter, down: nn.Parameter, ids: Tensor, weights: Tensor, path: str = "grouped_mm"
) -> Call:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts  # optional

    E, H, I = down.shape
    config = Qwen3MoeConfig(num_experts=E, hidden_size=H, moe_intermediate_size=I, experts_implementation=path)
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = gate_up, down
    return lambda: module(x, ids, weights.to(x.dtype))  # as Qwen3's router hands them over


# Each takes the arguments of `moekit.experts`, and returns its own forward pass on them.
PEERS: dict[str, Callable[..., Call]] = {"torch": _torch, "transformers": transformers}


def reason(error: Exception) -> str:
    """Why a peer has no figures, in one line."""
    return f"cannot run: {type(error).__name__}: {error}".splitlines()[0]
