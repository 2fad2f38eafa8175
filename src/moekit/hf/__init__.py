"""Importing this lets transformers' models take `experts_implementation="moekit"`, with or without PEFT's LoRA."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from moekit.hf import experts, lora

__all__ = ["enable"]

_QUANTISED = (
    'moekit has no kernels for quantised experts. Load them dequantised, or without experts_implementation="moekit"'
)


def enable(model: Any) -> dict[str, str]:
    """Switch a loaded model to moekit. Returns, for each experts layer by name, "fused" or why it is not."""
    layers = {name: module for name, module in model.named_modules() if type(module).__name__.endswith("Experts")}
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no layer of transformers' experts, whose class names end in Experts"
        )
    if any(p.itemsize == 1 for module in layers.values() for p in module.parameters()):
        raise NotImplementedError(_QUANTISED)
    if any(hasattr(module, "has_gate") for module in layers.values()):
        whole = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
        if whole is None:
            raise TypeError(f"enable needs a whole model, whose layers share one setting, got a {type(model).__name__}")
        whole.set_experts_implementation("moekit")
    return {name: experts.verdict(module) for name, module in layers.items()}


def _refuse(*_: Any, **__: Any) -> Tensor:
    raise NotImplementedError(_QUANTISED)


ExpertsInterface.register("moekit", experts.forward)
FP8ExpertsInterface.register("moekit", _refuse)
lora.install()
