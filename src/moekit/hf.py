"""Importing this lets transformers' models take `experts_implementation="moekit"`."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from moekit import layer, unfused
from moekit_gemm.gates import GATES

_QUANTISED = (
    'moekit has no kernels for quantised experts. Load them dequantised, or without experts_implementation="moekit"'
)


def enable(model: Any) -> dict[str, str]:
    """Switch a loaded model to moekit. Returns, for each experts layer by name, "fused" or why it is not."""
    layers = {name: module for name, module in model.named_modules() if type(module).__name__.endswith("Experts")}
    if any(p.itemsize == 1 for module in layers.values() for p in module.parameters()):
        raise NotImplementedError(_QUANTISED)
    if any(hasattr(module, "has_gate") for module in layers.values()):
        model.set_experts_implementation("moekit")
    return {name: _verdict(module) for name, module in layers.items()}


def _verdict(module: Any) -> str:
    if not hasattr(module, "has_gate") or module.config._experts_implementation != "moekit":
        return "not on moekit: the layer does not use transformers' experts interface"
    obstacle = _obstacle(module, _stored(module, module.down_proj).shape[2])
    return f"on moekit's products, but not fused: {obstacle}" if obstacle else "fused"


@torch.compiler.disable
def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    x, up, down = hidden_states, _stored(module, getattr(module, first)), _stored(module, module.down_proj)
    if _obstacle(module, down.shape[2]):
        activation = module._apply_gate if module.has_gate else module.act_fn
        biases = (getattr(module, f"{first}_bias"), module.down_proj_bias) if module.has_bias else None
        norm = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
        out = unfused.experts(x, up, down, top_k_index, top_k_weights, activation, biases, norm)
    else:
        out = layer.experts(x, up, down, top_k_index, top_k_weights)
    return out.to(hidden_states.dtype)


def _refuse(*_: Any, **__: Any) -> Tensor:
    raise NotImplementedError(_QUANTISED)


def _stored(module: Any, weight: Tensor) -> Tensor:
    """`weight` as [E, out, in]."""
    return weight.mT if module.is_transposed else weight


_probed: WeakKeyDictionary[nn.Module, tuple[Any, bool]] = WeakKeyDictionary()


def _obstacle(module: Any, I: int) -> str | None:
    """What keeps the module from the fused layer, if anything does."""
    if module.has_bias:
        return "it has biases"
    if getattr(module, "has_post_expert_norm", False):
        return "it has a norm after each expert"
    if not module.has_gate:
        return "it has no gate"
    activation = getattr(module, "act_fn", None)
    state = (
        getattr(module._apply_gate, "__func__", module._apply_gate),
        activation,
        _scalars(module),
        _scalars(activation),
    )
    if _probed.get(module, (None,))[0] != state:
        _probed[module] = state, _is_swiglu(module, activation, I)
    return None if _probed[module][1] else "its gate is not plain SwiGLU"


def _scalars(thing: Any) -> list[Any]:
    return [value for value in getattr(thing, "__dict__", {}).values() if type(value) in (bool, int, float)]


def _is_swiglu(module: Any, activation: Any, I: int) -> bool:
    """Names do not settle it, so try the gate on pairs of values that reach far past any clamp.

    A gate with tensors of its own may match now and not after training, so it never counts.
    """
    owned = [name for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))]
    if set(owned) - {"gate_up_proj", "down_proj"} or (isinstance(activation, nn.Module) and activation.state_dict()):
        return False
    with _disable_current_modes(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        sizes = 2 ** torch.arange(-4, 32, dtype=torch.float32)
        values = torch.cat([-sizes, sizes[:1] * 0, sizes])
        pairs = torch.cartesian_prod(values, values)
        h = pairs[torch.arange(len(pairs) + -len(pairs) % I) % len(pairs)].view(-1, I, 2).mT.flatten(1)
        return torch.allclose(module._apply_gate(h.clone()).float(), GATES["swiglu"](h), rtol=1e-5, atol=1e-20)


ExpertsInterface.register("moekit", _forward)
FP8ExpertsInterface.register("moekit", _refuse)
