"""Hands PEFT's adapters on expert weights to `moekit.experts`, where PEFT would add them to a copy of the weights."""

import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moekit import LoRA
from moekit.hf.experts import WEIGHTS, offered, on_moekit

PEFT_SERIES = ("0.21", "0.22")  # the method replaced here is private, so each release needs testing


def install() -> None:
    """Replace the step in which PEFT merges. Other layers, and other releases of PEFT, keep it."""
    if not importlib.util.find_spec("peft"):
        return
    try:
        import peft

        if ".".join(peft.__version__.split(".")[:2]) not in PEFT_SERIES:
            raise ImportError(f"it needs peft {' or '.join(PEFT_SERIES)}, and {peft.__version__} is installed")
        from peft.tuners.lora.layer import ParamWrapper
    except ImportError as error:
        warnings.warn(f"moekit's LoRA is off, so PEFT will merge adapters into a copy: {error}", stacklevel=2)
        return
    merge = ParamWrapper._activate_lora

    def activate(wrapper: Any, active_adapters: list[str]) -> AbstractContextManager[None]:
        module = wrapper.get_base_layer()
        if wrapper.parameter_name in WEIGHTS and on_moekit(module):
            if adapter := _adapter(wrapper, module._parameters.get(wrapper.parameter_name), active_adapters):
                return _offer(module, wrapper.parameter_name, adapter)
        return merge(wrapper, active_adapters)

    ParamWrapper._activate_lora = activate


def _adapter(wrapper: Any, weight: Tensor | None, names: list[str]) -> LoRA | None:
    """The active adapters as one. None if there are none, or if any tensor is sharded, offloaded or parametrised."""
    E, lora_A, lora_B = wrapper.num_experts, wrapper.lora_A, wrapper.lora_B
    if weight is None or weight.ndim != 3 or weight.shape[0] != E:
        return None
    parts = []
    for name in names:
        if name in lora_A:
            a, b = lora_A[name].weight, lora_B[name].weight
            if any(type(t) not in (nn.Parameter, Tensor) or t.device != weight.device for t in (weight, a, b)):
                return None
            # PEFT keeps a as [E * r, in], but b as [out, r * E].
            a, b = a.view(E, -1, a.shape[1]), b.view(b.shape[0], -1, E).permute(2, 0, 1)
            parts.append(LoRA(a, b, wrapper.scaling[name]))
    if len(parts) > 1:
        return LoRA(torch.cat([p.a * p.scale for p in parts], 1), torch.cat([p.b for p in parts], 2))
    return parts[0] if parts else None


@contextmanager
def _offer(module: nn.Module, name: str, adapter: LoRA) -> Iterator[None]:
    offered.adapters[name] = adapter
    try:
        yield
    finally:
        ignored = offered.adapters.pop(name, None)
    if ignored:
        raise RuntimeError(
            f"{type(module).__name__} is set to run on moekit, but its forward was replaced and left out a LoRA "
            'adapter. Undo that replacement, or load the model without experts_implementation="moekit"'
        )
