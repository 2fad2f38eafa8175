"""The trainable module: a router, routed experts and shared experts, under transformers' parameter names."""

from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import functional as F

from moekit import layer, parallel
from moekit._runtime import check, check_int
from moekit.router import Router, Routing
from moekit_routing import MAX_EXPERTS


class MoE(nn.Module):
    """A Mixture-of-Experts layer of SwiGLU experts. Calling it changes no state, so it is safe to recompute.

    Args:
        hidden: H, the width of a token.
        intermediate: I, the inner width of an expert.
        num_experts: E, over all ranks.
        top_k: K, the experts that a token chooses.
        shared_intermediate: the inner width of a dense MLP that every token also passes through, or 0 for none.
        shared_gate: multiply that MLP's output by the sigmoid of a linear function of the token.
        selection_bias: keep an fp32 bias that enters the choice of experts alone, and that `update_bias` moves.
        capacity_factor: an expert takes at most this many times its even share of a call's slots, rounded up, and
            drops those that come later. None drops nothing.
        fp32_logits: compute the router's logits in fp32, whatever the module's dtype and autocast's.
        expert_parallel: a process group or a one-dimensional mesh, over whose ranks the experts are sharded.
        router: `score`, `normalize`, `scale`, `groups`, `top_groups` and `group_score`, for `moekit_routing.top_k`.
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        top_k: int,
        *,
        shared_intermediate: int = 0,
        shared_gate: bool = False,
        selection_bias: bool = False,
        capacity_factor: float | None = None,
        fp32_logits: bool = True,
        expert_parallel: dist.ProcessGroup | DeviceMesh | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **router: Any,
    ) -> None:
        super().__init__()
        H, I = check_int("hidden", hidden, 1), check_int("intermediate", intermediate, 1)
        E = check_int("num_experts", num_experts, 1, MAX_EXPERTS)
        K = check_int("top_k", top_k, 1, E)
        S = check_int("shared_intermediate", shared_intermediate, 0)
        if shared_gate and not S:
            raise ValueError("shared_gate needs shared experts, got shared_intermediate=0")
        mesh = None if expert_parallel is None else parallel.as_mesh(expert_parallel, E)
        on: dict[str, Any] = {"device": device, "dtype": dtype}

        self.hidden = H
        self.gate = Router(torch.empty(E, H, **on), K, router, selection_bias, capacity_factor, fp32_logits)
        self.experts = Experts(torch.empty(E, 2 * I, H, **on), torch.empty(E, H, I, **on), mesh)
        # transformers has the plural in models without a gate, and the singular in those with one.
        self.shared_experts = MLP(H, S, on) if S and not shared_gate else None
        self.shared_expert = MLP(H, S, on) if shared_gate else None
        self.shared_expert_gate = nn.Linear(H, 1, bias=False, **on) if shared_gate else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw every weight as `nn.Linear` would, and zero the selection bias.

        A sharded weight is drawn whole and then cut, so a seed gives the same layer on any number of ranks.
        """
        for weight in self.parameters():
            bound = weight.shape[-1] ** -0.5
            values = torch.empty(weight.shape, device=weight.device, dtype=weight.dtype).uniform_(-bound, bound)
            if isinstance(weight, DTensor):
                values = distribute_tensor(values, weight.device_mesh, weight.placements, src_data_rank=None)
            weight.copy_(values)
        for bias in self.buffers():
            bias.zero_()

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, ids: Tensor | None = None, return_routing: bool = False
    ) -> Tensor | tuple[Tensor, Routing]:
        """The output for `x` [..., H], in its shape; with `return_routing`, also what the losses and the bias need.

        `mask` [...] is False at padding, which gives zeros, takes no capacity, and enters no count, loss or gradient.
        `ids` [..., K] is a choice of experts already made, which the router only weighs.
        """
        check("x", x, device=self.gate.weight.device)
        check("x", x, (*x.shape[:-1], self.hidden))
        if mask is None:
            mask = x.new_ones(x.shape[:-1], dtype=torch.bool)
        else:
            check("mask", mask, x.shape[:-1], [torch.bool], x.device)
            x = x.masked_fill(~mask[..., None], 0)
        routing = self.gate(x, mask, ids)
        y = self.experts(x, routing.ids, routing.weights)
        if self.shared_experts is not None:
            y = y + self.shared_experts(x)
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            y = y + self.shared_expert(x) * self.shared_expert_gate(x).sigmoid()
        return (y, routing) if return_routing else y

    def update_bias(self, counts: Tensor, *, rate: float = 1e-3, group: dist.ProcessGroup | None = None) -> None:
        """Move the selection bias by `rate` towards the experts that had less than the mean load, keeping its mean.

        Call it once per optimiser step, after backward, with `Routing.counts` added over the step's micro-batches. In
        a distributed run every rank of `group` (by default, all) must call it, and their counts are added.
        """
        bias = self.gate.e_score_correction_bias
        if bias is None:
            raise ValueError("update_bias needs a layer made with selection_bias=True")
        check("gate.e_score_correction_bias", bias, dtypes=[torch.float32])
        check("counts", counts, bias.shape, [torch.int32, torch.int64], bias.device)
        total = counts.to(torch.int64, copy=True)
        if dist.is_initialized():
            dist.all_reduce(total, group=group)
        step = rate * (total.sum() - len(total) * total).sign().float()
        bias += step - step.mean()


class Experts(nn.Module):
    def __init__(self, gate_up: Tensor, down: Tensor, mesh: DeviceMesh | None) -> None:
        super().__init__()
        if mesh is not None:
            gate_up, down = parallel.shard(gate_up, mesh), parallel.shard(down, mesh)
        self.gate_up_proj, self.down_proj = nn.Parameter(gate_up), nn.Parameter(down)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        gate_up, down = self.gate_up_proj, self.down_proj
        tokens, ids, weights = (t.reshape(-1, t.shape[-1]) for t in (x, ids, weights))
        if isinstance(gate_up, DTensor) and isinstance(down, DTensor):  # FSDP has undone its own sharding by now
            y = parallel.experts(tokens, gate_up, down, ids, weights)
        else:
            y = layer.experts(tokens, gate_up, down, ids, weights)
        # As in nn.Linear: were the output a view, a caller's `y += x` would drop FSDP's backward hook.
        return torch.ops.aten._unsafe_view(y, x.shape)

    def extra_repr(self) -> str:
        return "num_experts={}, hidden={}, intermediate={}".format(*self.down_proj.shape)


class MLP(nn.Module):
    def __init__(self, hidden: int, intermediate: int, on: dict[str, Any]) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, intermediate, bias=False, **on)
        self.up_proj = nn.Linear(hidden, intermediate, bias=False, **on)
        self.down_proj = nn.Linear(intermediate, hidden, bias=False, **on)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
