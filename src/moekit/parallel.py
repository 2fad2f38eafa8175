"""Expert parallelism: each rank holds a run of the experts, and rows travel to them and back by all-to-all."""

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from moekit import layer
from moekit._autograd import autocast
from moekit_permute import expand_to_fused
from moekit_reduce import reduce_fused
from moekit_routing import plan


def as_mesh(ranks: dist.ProcessGroup | DeviceMesh, num_experts: int) -> DeviceMesh:
    """The mesh over which to shard that many experts."""
    if isinstance(ranks, dist.ProcessGroup):
        ranks = DeviceMesh.from_group(ranks, "cuda" if "nccl" in dist.get_backend_config(ranks) else "cpu")
    if not isinstance(ranks, DeviceMesh):
        raise TypeError(f"expert_parallel must be a ProcessGroup or a DeviceMesh, got {ranks!r}")
    if ranks.ndim != 1:
        raise ValueError(f'expert_parallel must have one dimension, as mesh["ep"] does, got shape {list(ranks.shape)}')
    if num_experts % ranks.size():
        raise ValueError(f"num_experts must be a multiple of expert_parallel's {ranks.size()} ranks, got {num_experts}")
    return ranks


def shard(weight: Tensor, mesh: DeviceMesh) -> DTensor:
    return distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None)


def experts(x: Tensor, ids: Tensor, weights: Tensor, gate: layer.Activation, parameters: dict[str, DTensor]) -> Tensor:
    """`moekit.experts` on this rank's tokens [T, H], with its weights and biases, by name, from `shard`.

    Every rank must call it, and its backward. It waits for the device once, to learn the sizes of the messages.
    """
    for name, parameter in parameters.items():
        if (placements := getattr(parameter, "placements", None)) != (Shard(0),):
            raise ValueError(f"{name} must be sharded by expert alone, got {placements}")
    group, E = parameters["down"].device_mesh.get_group(), len(parameters["down"])
    (x,) = autocast(x)  # before the rows travel
    counts, _, slot_of_row, row_of_slot = plan(ids, E)
    arrivals = torch.empty_like(counts)  # by sender, and then by expert of this rank
    dist.all_to_all_single(arrivals, counts, group=group)
    sent, received = torch.stack([counts, arrivals]).view(2, group.size(), -1).sum(-1).tolist()

    rows = _Exchange.apply(expand_to_fused(x, row_of_slot, slot_of_row[: sum(sent)]), sent, received, group)
    local_ids = torch.repeat_interleave(arrivals, output_size=len(rows))[:, None] % (E // group.size())
    local: dict[str, Any] = {name: _local(parameter) for name, parameter in parameters.items()}
    rows = layer.experts(rows, ids=local_ids, weights=rows.new_ones(len(rows), 1), gate=gate, **local)
    return reduce_fused(_Exchange.apply(rows, received, sent, group), weights, row_of_slot)


def _local(weight: DTensor) -> Tensor:
    """This rank's experts. Their gradient is a mean over the ranks, as data parallelism makes every other one."""
    local, ranks = weight.to_local(), weight.device_mesh.size()
    if local.requires_grad:
        local.register_hook(lambda grad: grad / ranks)
    return local


class _Exchange(torch.autograd.Function):
    """Sends `sent[r]` rows to rank r, and receives `received[r]` from it. Gradients go the other way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        out = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        return _Exchange.apply(dout, *ctx.way_back), None, None, None
