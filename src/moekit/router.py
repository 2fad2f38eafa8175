"""The router of `moekit.MoE`: from tokens to a choice of experts, and the figures of that choice."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import moekit_routing


class Routing(NamedTuple):
    """What one call of a layer's router decided, for this process's tokens."""

    logits: Tensor  # [..., E]
    weights: Tensor  # fp32 [..., K]
    ids: Tensor  # int32 [..., K]; -1 at padding and at dropped slots
    counts: Tensor  # int32 [E]: the slots that chose each expert, dropped or not
    dropped: Tensor  # int32 [E]: those of them that were over capacity
    mask: Tensor  # bool [...]; False at padding
    score: str

    @property
    def imbalance(self) -> Tensor:
        """The busiest expert's count over the mean count: 1 if the load is even, and 0 without tokens."""
        return self.counts.max() / self.counts.sum().clamp(min=1) * len(self.counts)


class Router(nn.Module):
    e_score_correction_bias: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        top_k: int,
        options: dict[str, Any],
        bias: bool,
        selection_bias: bool,
        capacity_factor: float | None,
        fp32_logits: bool,
    ) -> None:
        super().__init__()
        E = len(weight)
        if unknown := options.keys() - {"score", "normalize", "scale", "groups", "top_groups", "group_score"}:
            raise TypeError(f"MoE got an unexpected keyword argument {min(unknown)!r}")
        moekit_routing.top_k(torch.empty(0, E, device="cpu"), top_k, bias=None, ids=None, **options)  # checks them
        if capacity_factor is not None and not capacity_factor > 0:
            raise ValueError(f"capacity_factor must be positive or None, got {capacity_factor}")
        self.top_k, self.options, self.capacity_factor, self.fp32_logits = top_k, options, capacity_factor, fp32_logits
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(weight.new_empty(E)) if bias else None
        correction = weight.new_empty(E, dtype=torch.float32) if selection_bias else None
        self.register_buffer("e_score_correction_bias", correction)

    def forward(self, x: Tensor, mask: Tensor, ids: Tensor | None) -> Routing:
        if self.fp32_logits:
            with torch.autocast(x.device.type, enabled=False):
                logits = F.linear(x.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        else:
            logits = F.linear(x, self.weight, self.bias)
        weights, ids = moekit_routing.top_k(
            logits, self.top_k, bias=self.e_score_correction_bias, ids=ids, **self.options
        )
        ids = ids.masked_fill(~mask[..., None], -1)
        counts, offsets, _, row_of_slot = moekit_routing.plan(ids, logits.shape[-1])
        dropped = torch.zeros_like(counts)
        if self.capacity_factor is not None:
            capacity = (offsets[-1].double() * self.capacity_factor / len(counts)).ceil()
            ids = ids.masked_fill(row_of_slot - offsets[ids] >= capacity, -1)
            dropped = (counts - capacity).clamp(min=0).int()
        return Routing(logits, weights, ids, counts, dropped, mask, self.options.get("score", "softmax"))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast of the module leaves the selection bias in fp32: in bf16, a step of 0.001 is lost on a bias of 0.5."""
        before = self.e_score_correction_bias
        super()._apply(fn, recurse)
        after = self.e_score_correction_bias
        if before is not None and after is not None and after.dtype != torch.float32:
            self.e_score_correction_bias = before.to(after.device, torch.float32)
        return self

    def extra_repr(self) -> str:
        settings = {"top_k": self.top_k, **self.options, "capacity_factor": self.capacity_factor}
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())
