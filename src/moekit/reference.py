"""The layer in plain PyTorch, for any device and dtype: its specification."""

import torch
from torch import Tensor
from torch.nn import functional as F

from moekit.arguments import Activation, Adapters, Norm, checked_gate
from moekit.projection import LoRA


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    gate: str | Activation = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    lora: Adapters | None = None,
    norm: Norm | None = None,
) -> Tensor:
    """As `moekit.experts`, one expert at a time, with low-rank factors merged into their weights."""
    gate = checked_gate(gate, interleaved)
    first, second = map(_linears, (gate_up, down), (gate_up_bias, down_bias), lora or (None, None))
    tokens = x.shape[:-1].numel()
    rows, ids, weights = (t.reshape(tokens, t.shape[-1]) for t in (x, ids.long(), weights))
    out = torch.zeros_like(rows, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert in range(len(down)):
        token, k = torch.where(ids == expert)
        y = F.linear(gate(F.linear(rows[token], *first[expert])), *second[expert])
        y = y if norm is None else norm(y, ids[token, k])
        out.index_add_(0, token, y.to(out.dtype) * weights[token, k, None].to(out.dtype))
    return out.to(x.dtype).reshape(x.shape)


def _linears(weight: Tensor, bias: Tensor | None, lora: LoRA | None) -> list[tuple[Tensor, ...]]:
    """Each expert's arguments to `F.linear`."""
    if lora is not None:
        weight = weight + (lora.scale * lora.b @ lora.a).to(weight.dtype)
    return list(zip(weight, *([] if bias is None else [bias.to(weight.dtype)]), strict=True))
