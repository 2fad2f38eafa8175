"""The layer in plain PyTorch, for any device and dtype: its specification, and what CPU tensors run."""

import torch
from torch import Tensor

from moekit_gemm import gates


def experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, *, gate: str = "swiglu") -> Tensor:
    tokens = x.shape[:-1].numel()
    rows, ids, weights = (t.reshape(tokens, t.shape[-1]) for t in (x, ids.long(), weights))
    out = torch.zeros_like(rows, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        token, k = torch.where(ids == expert)
        y = gates.named(gate)(rows[token] @ first.T) @ second.T
        out.index_add_(0, token, y.to(out.dtype) * weights[token, k, None].to(out.dtype))
    return out.to(x.dtype).reshape(x.shape)
