"""Checks and times one transformers model, switched between moekit and the experts that it has by default."""

import copy
import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moekit.bench.check import check, widen
from moekit.bench.measure import Call, memory_mib, steady_us
from moekit.bench.report import Record
from moekit.bench.workload import Settings


class Switch:
    def __init__(self, settings: Settings, config: Any) -> None:
        importlib.import_module("moekit.hf")  # optional
        self.device, self.config = settings.device, config
        self.implementations = {"moekit": "moekit"}
        if "transformers" in settings.peers:
            self.implementations["transformers"] = config._experts_implementation

    def run(self, name: str, call: Call) -> Any:
        self.config._experts_implementation = self.implementations[name]
        return call()

    def check(self, experts: nn.Module, forward: Call, gradients: bool = True) -> str:
        """Check `experts` on what `forward` feeds them, against their eager code. Returns a remark on the routing.

        Whole models cannot be compared closely: one rounding sends a token to other experts in the next layer.
        """
        fed: list[Tensor] = []
        with experts.register_forward_pre_hook(lambda _, inputs: fed.extend(inputs)), torch.no_grad():
            self.run("moekit", forward)
        x, ids, weights = fed
        dy = torch.randn_like(x) if gradients else None
        reference: Any = copy.deepcopy(experts).to(widen(x).dtype)
        eager = next(module for module in reference.modules() if hasattr(module, "config"))
        eager.config._experts_implementation = "eager"
        got, want = _results(experts, x, ids, weights, dy), _results(reference, widen(x), ids, widen(weights), dy)
        for name in want:
            check(name, got[name], want[name], x.dtype)
        load = ids.flatten().bincount().max() * len(eager.down_proj) / ids.numel()
        return f"the busiest expert has {load:.1f} times its share"

    def time(self, op: str, call: Call, seconds: float = 0.05, note: str | None = None) -> list[Record]:
        calls = {name: partial(self.run, name, call) for name in self.implementations}
        times = dict(zip(calls, steady_us(list(calls.values()), self.device, seconds), strict=True))
        records = []
        for name, us in times.items():
            peak = memory_mib(calls[name])[1] if self.device.type == "cuda" else None
            record = Record(op, name, us, peak_mib=peak, note=note if name == "moekit" else None)
            records.append(record.against("transformers", times.get("transformers")))
        return records


def _results(experts: nn.Module, x: Tensor, ids: Tensor, weights: Tensor, dy: Tensor | None) -> dict[str, Tensor]:
    if dy is None:
        with torch.no_grad():
            return {"the output": experts(x, ids, weights)}
    leaves = {"x": x.detach().requires_grad_(), "the routing weights": weights.detach().requires_grad_()}
    out = experts(leaves["x"], ids, leaves["the routing weights"])
    leaves |= {name: p for name, p in experts.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(out, list(leaves.values()), dy.to(out.dtype))
    return {"the output": out} | {f"the gradient of {name}": g for name, g in zip(leaves, gradients, strict=True)}
