"""Train a small MoE language model twice, on moekit's experts and on their plain-PyTorch reference, and compare.

The text is Python's own language manual, as bytes. A GPU trains in bf16. Under torchrun, moekit's experts are sharded
over the ranks, while the reference stays data parallel.

    python examples/train_language_model.py
    torchrun --standalone --nproc-per-node 2 examples/train_language_model.py
"""

import argparse
from importlib.util import find_spec
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import moekit

H, HEADS, LAYERS, LENGTH = 128, 4, 2, 64


class Block(nn.Module):
    def __init__(self, mesh: DeviceMesh | None) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(H), nn.Linear(H, 3 * H))
        self.project, self.norm = nn.Linear(H, H), nn.LayerNorm(H)
        self.moe = moekit.MoE(H, 128, 8, 2, score="sigmoid", selection_bias=True, expert_parallel=mesh)

    def forward(self, x: Tensor) -> tuple[Tensor, moekit.Routing]:
        q, k, v = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        y, routing = self.moe(self.norm(x), return_routing=True)
        return x + y, routing


class Model(nn.Module):
    def __init__(self, mesh: DeviceMesh | None) -> None:
        super().__init__()
        self.embed, self.places = nn.Embedding(256, H), nn.Parameter(torch.randn(LENGTH, H))
        self.blocks = nn.ModuleList(Block(mesh) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(H), nn.Linear(H, 256))

    def forward(self, text: Tensor) -> tuple[Tensor, list[moekit.Routing]]:
        x, routings = self.embed(text[:, :-1]) + self.places, []
        for block in self.blocks:
            x, routing = block(x)
            routings.append(routing)
        return F.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten()), routings


def use_reference(experts: nn.Module) -> None:
    experts.forward = lambda x, *choice: moekit.reference.experts(x, experts.gate_up_proj, experts.down_proj, *choice)


def train(name: str, steps: int, device: str, mesh: DeviceMesh | None) -> list[float]:
    rank, ranks = (0, 1) if mesh is None else (mesh.get_rank(), mesh.size())
    torch.manual_seed(0)  # the same weights and batches for both runs, on any number of ranks
    with torch.device(device):
        model = Model(mesh if name == "moekit" else None)
    experts = nn.ModuleList(block.moe.experts for block in model.blocks)
    if name == "reference":
        for each in experts:
            use_reference(each)
    if mesh is not None:
        fully_shard(model, mesh=mesh, ignored_params=set(experts.parameters()) if name == "moekit" else None)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    windows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, LENGTH + 1, 1)

    losses = []
    for step, starts in enumerate(torch.randint(len(windows), (steps, 32))):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss, routings = model(windows[starts[rank::ranks]].to(device))
        (loss + 1e-3 * moekit.balance_loss(routings) + 1e-4 * moekit.z_loss(routings)).backward()
        optimiser.step()
        optimiser.zero_grad()
        for block, routing in zip(model.blocks, routings, strict=True):
            block.moe.update_bias(routing.counts)

        loss = loss.detach() / ranks
        if mesh is not None:
            dist.all_reduce(loss)
        losses.append(loss.item())
        if rank == 0 and (step % 50 == 0 or step == steps - 1):
            print(f"{name} step {step}: loss {losses[-1]:.4f}, imbalance {routings[-1].imbalance:.2f}")
    return losses


def report(curves: dict[str, list[float]], path: str) -> None:
    ours, reference = map(torch.tensor, curves.values())
    gaps = (ours - reference).abs() / reference
    print(f"the curves differ by {gaps.mean():.3%} on average, and by {gaps.max():.3%} at most")
    if find_spec("matplotlib") is None:
        print("install matplotlib for a plot")
        return
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss, in nats per byte"})
    for (name, losses), style in zip(curves.items(), ("-", "--"), strict=True):
        axes.plot(losses, style, linewidth=1, label=name)
    axes.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", default="loss.png", help="where to save the plot")
    args = parser.parse_args()
    device, mesh = "cuda" if torch.cuda.is_available() else "cpu", None
    if dist.is_torchelastic_launched():
        dist.init_process_group(dist.get_default_backend_for_device(device))
        mesh = init_device_mesh(device, (dist.get_world_size(),))

    curves = {name: train(name, args.steps, device, mesh) for name in ("moekit", "reference")}
    if mesh is None or mesh.get_rank() == 0:
        report(curves, args.plot)
    if mesh is not None:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
