"""Runs a module of transformers' experts interface as `moekit.experts`."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

import moekit
from moekit._checks import FLOATS
from moekit.hf import probe

WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


class _Offered(threading.local):
    """Adapters for the layer that this thread is about to call, by the name of their weight."""

    def __init__(self) -> None:
        self.adapters: dict[str, moekit.LoRA] = {}


offered = _Offered()


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up, down = getattr(module, first), module.down_proj
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    adapters = offered.adapters.pop(first, None), offered.adapters.pop("down_proj", None)
    out = moekit.experts(
        hidden_states.to(down.dtype) if down.dtype in FLOATS else hidden_states,  # as transformers' own kernels do
        gate_up,
        down,
        top_k_index,
        top_k_weights,
        gate=_gate(module, down.shape[2]),
        gate_up_bias=getattr(module, f"{first}_bias") if module.has_bias else None,
        down_bias=module.down_proj_bias if module.has_bias else None,
        lora=adapters if any(adapters) else None,
        norm=_norm(module),
    )
    return out.to(hidden_states.dtype)


def on_moekit(module: Any) -> bool:
    """Whether calling `module` leads to `forward`. A subclass or a patch may have replaced the interface's method."""
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and "get_interface" in code.co_names and _implementation(module) == "moekit"


def verdict(module: Any) -> str:
    method = getattr(module, "_old_forward", module.forward)  # accelerate's hooks keep it under that name
    if not on_moekit(module) or getattr(method, "__func__", None) is not type(module).forward:
        return "not on moekit: the layer does not use transformers' experts interface"
    if _norm(module):
        return "on moekit's products, but not fused: it has a norm after each expert"
    if not isinstance(_gate(module, module.down_proj.shape[1 if module.is_transposed else 2]), moekit.Gate):
        return "on moekit's products, but not fused: its gate is not one that the kernels have"
    return "fused"


def _implementation(module: Any) -> str | None:
    return module.config._experts_implementation if hasattr(module, "has_gate") else None


def _gate(module: Any, I: int) -> moekit.Gate | Callable[[Tensor], Tensor]:
    own = module._apply_gate if module.has_gate else module.act_fn
    return probe.recognise(own, module.has_gate, I) or own


def _norm(module: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    return module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
