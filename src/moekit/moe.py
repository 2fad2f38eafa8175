"""The trainable module: a router, routed experts and shared experts, under transformers' parameter names."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import functional as F

from moekit import layer, parallel
from moekit._checks import check, check_int
from moekit.arguments import Activation, checked_gate
from moekit.records import by_token
from moekit.router import Router, Routing
from moekit_gemm.gates import Gate
from moekit_routing import MAX_EXPERTS


class MoE(nn.Module):
    """A Mixture-of-Experts layer. Calling it changes no state, so it is safe to recompute.

    Args:
        hidden: H, the width of a token.
        intermediate: I, the inner width of an expert.
        num_experts: E, over all ranks.
        top_k: K, the experts that a token chooses.
        gate: the activation of the routed and the shared experts, as for `moekit.experts`. A function must halve the
            width of its argument, and have no parameters.
        bias: give both projections of each routed expert a bias.
        router_bias: give the logits a trained bias, which enters both the choice and the weights.
        weigh_inputs: a slot's weight multiplies its expert's input, and not its output.
        jitter: in training, multiply `x` by uniform noise from 1 - jitter to 1 + jitter.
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
        gate: str | Activation = "swiglu",
        bias: bool = False,
        router_bias: bool = False,
        weigh_inputs: bool = False,
        jitter: float = 0.0,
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
        if not 0 <= jitter < 1:
            raise ValueError(f"jitter must be at least 0 and less than 1, got {jitter}")
        gate = checked_gate(gate)
        if isinstance(gate, nn.Module) and gate.state_dict():
            raise ValueError(f"gate must have no parameters or buffers, got {gate}")
        if not isinstance(bias, bool):
            raise TypeError(f"bias must be a bool, got {type(bias).__name__}")
        mesh = None if expert_parallel is None else parallel.as_mesh(expert_parallel, E)
        if mesh is not None and device is None and torch.get_default_device().type == "cpu":
            device = mesh.device_type  # where sharding will put the experts
        on: dict[str, Any] = {"device": device, "dtype": dtype}

        self.hidden, self.weigh_inputs, self.jitter = H, weigh_inputs, jitter
        self.keeps_zeros = isinstance(gate, Gate) or not S  # a function may give the shared experts something for them
        self.gate = Router(
            torch.empty(E, H, **on), K, router, router_bias, selection_bias, capacity_factor, fp32_logits
        )
        self.experts = Experts(E, H, I, gate, bias, mesh, on)
        # transformers has the plural in models without a gate, and the singular in those with one.
        self.shared_experts = MLP(H, S, gate, on) if S and not shared_gate else None
        self.shared_expert = MLP(H, S, gate, on) if shared_gate else None
        self.shared_expert_gate = nn.Linear(H, 1, bias=False, **on) if shared_gate else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw every weight as `nn.Linear` would, and zero every bias.

        A sharded weight is drawn whole and then cut, so a seed gives the same layer on any number of ranks.
        """
        for name, weight in self.named_parameters():
            bound = 0 if name.endswith("bias") else weight.shape[-1] ** -0.5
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
        masks_output = mask is not None and not self.keeps_zeros
        if mask is None:
            mask = x.new_ones(x.shape[:-1], dtype=torch.bool)
        else:
            check("mask", mask, x.shape[:-1], [torch.bool], x.device)
            x = x.masked_fill(~mask[..., None], 0)
        if self.training and self.jitter:
            x = x * torch.empty_like(x).uniform_(1 - self.jitter, 1 + self.jitter)
        routing = self.gate(x, mask, ids)
        if self.weigh_inputs:  # each slot becomes a token with one choice
            weights = routing.weights[..., None]
            slots = self.experts(
                (x[..., None, :] * weights).to(x.dtype), routing.ids[..., None], torch.ones_like(weights)
            )
            y = slots.sum(-2, dtype=slots.dtype)
        else:
            y = self.experts(x, routing.ids, routing.weights)
        if self.shared_experts is not None:
            y = y + self.shared_experts(x)
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            y = y + self.shared_expert(x) * self.shared_expert_gate(x).sigmoid()
        if masks_output:
            y = y.masked_fill(~mask[..., None], 0)
        return (y, routing) if return_routing else y

    def update_bias(self, counts: Tensor, *, rate: float = 1e-3, group: dist.ProcessGroup | None = None) -> None:
        """Move the selection bias by `rate` towards the experts that had less than the mean load, keeping its mean.

        Call it once per optimiser step, after backward, with `Routing.counts` added over the step's micro-batches. In
        a distributed run every rank of `group` (by default, all) must call it, and their counts are added.
        """
        bias = self.gate.e_score_correction_bias
        if bias is None:
            raise ValueError("update_bias needs a layer made with selection_bias=True")
        if not 0 <= rate < math.inf:
            raise ValueError(f"rate must be finite and not negative, got {rate}")
        check("gate.e_score_correction_bias", bias, dtypes=[torch.float32])
        check("counts", counts, bias.shape, [torch.int32, torch.int64], bias.device)
        total = counts.to(torch.int64, copy=True)
        if dist.is_initialized():
            dist.all_reduce(total, group=group)
        step = rate * (total.sum() - len(total) * total).sign().float()
        bias += step - step.mean()


def _parts(gate: Activation) -> int:
    return gate.parts if isinstance(gate, Gate) else 2


class Experts(nn.Module):
    def __init__(
        self, E: int, H: int, I: int, gate: Activation, bias: bool, mesh: DeviceMesh | None, on: dict[str, Any]
    ) -> None:
        super().__init__()
        first, width = "gate_up_proj" if _parts(gate) == 2 else "up_proj", _parts(gate) * I
        parameters = [("gate_up", first, [E, width, H]), ("down", "down_proj", [E, H, I])]
        if bias:
            parameters += [(f"{argument}_bias", f"{name}_bias", shape[:2]) for argument, name, shape in parameters]
        for _, name, shape in parameters:
            whole = torch.empty(shape, **on)
            self.register_parameter(name, nn.Parameter(whole if mesh is None else parallel.shard(whole, mesh)))
        self.gate, self.names = gate, {argument: name for argument, name, _ in parameters}

    def arguments(self) -> dict[str, Tensor]:
        """The parameters, under the names that `moekit.experts` has for them."""
        return {argument: getattr(self, name) for argument, name in self.names.items()}

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        tokens, ids, weights = by_token(x, ids, weights)
        parameters: dict[str, Any] = self.arguments()
        if isinstance(parameters["down"], DTensor):  # FSDP has undone its own sharding by now
            y = parallel.experts(tokens, ids, weights, self.gate, parameters)
        else:
            y = layer.experts(tokens, ids=ids, weights=weights, gate=self.gate, **parameters)
        # As in nn.Linear: were the output a view, a caller's `y += x` would drop FSDP's backward hook.
        return torch.ops.aten._unsafe_view(y, x.shape)

    def extra_repr(self) -> str:
        return "num_experts={}, hidden={}, intermediate={}, gate={}".format(*self.arguments()["down"].shape, self.gate)


class MLP(nn.Module):
    def __init__(self, H: int, I: int, gate: Activation, on: dict[str, Any]) -> None:
        super().__init__()
        self.gate = gate._replace(interleaved=False) if isinstance(gate, Gate) else gate
        self.gate_proj = nn.Linear(H, I, bias=False, **on) if _parts(gate) == 2 else None
        self.up_proj = nn.Linear(H, I, bias=False, **on)
        self.down_proj = nn.Linear(I, H, bias=False, **on)
        self.is_swiglu = self.gate == Gate()

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(self.gate(self.up_proj(x)))
        gate, up = self.gate_proj(x), self.up_proj(x)
        # The usual gate is spared a copy of both halves.
        return self.down_proj(F.silu(gate) * up if self.is_swiglu else self.gate(torch.cat([gate, up], -1)))
