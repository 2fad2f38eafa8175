"""What a caller passes for each of the layer's two products, checked and in the form that its passes take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from moekit._checks import FLOATS, check


class LoRA(NamedTuple):
    """Low-rank factors `a` [E, r, in] and `b` [E, out, r], of any float dtype. They add `scale * b @ a` to a weight."""

    a: Tensor
    b: Tensor
    scale: float = 1.0


class Projection(NamedTuple):
    """`rows @ (weight + b @ a).mT + bias` for each expert. The same record holds gradients, or which are wanted."""

    weight: Any  # [E, out, in]
    bias: Any = None
    a: Any = None
    b: Any = None
    up: Any = None  # the second half of the rows of `weight`, if it is held apart

    @property
    def width(self) -> int:
        return self.weight.shape[1] * (1 if self.up is None else 2)


def projection(name: str, x: Tensor, weight: Tensor, bias: Tensor | None, lora: LoRA | None) -> Projection:
    """Autograd sees the casts and copies here, so each gradient comes back in its argument's dtype and shape."""
    if bias is not None:
        check(f"{name}_bias", bias, dtypes=FLOATS)
        bias = bias.to(x.dtype).contiguous()
    if lora is None:
        return Projection(weight, bias)
    if not isinstance(lora, LoRA):
        raise TypeError(f"the lora for {name} must be a LoRA or None, got {type(lora).__name__}")
    if not isinstance(lora.scale, int | float):
        raise TypeError(f"lora.scale for {name} must be a Python number, got {type(lora.scale).__name__}")
    check(name, weight, ("E", "out", "in"))
    E, outer, inner = weight.shape
    check(f"lora.a for {name}", lora.a, (E, "r", inner), FLOATS, x.device)
    check(f"lora.b for {name}", lora.b, (E, outer, lora.a.shape[1]), FLOATS, x.device)
    a, b = lora.a * lora.scale, lora.b
    if (spare := -a.shape[1] % 16) or not a.shape[1]:  # for wide loads
        a, b = F.pad(a, (0, 0, 0, spare or 16)), F.pad(b, (0, spare or 16))
    return Projection(weight, bias, _laid_out(a, weight, x.dtype), _laid_out(b, weight, x.dtype))


def _laid_out(factor: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    """The same way round as the weight, so that one mainloop can read both."""
    transposed = like.stride(2) != 1
    factor = (factor.mT if transposed else factor).to(dtype, memory_format=torch.contiguous_format).contiguous()
    return factor.mT if transposed else factor
