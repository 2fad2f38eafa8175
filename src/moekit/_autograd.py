"""How ops meet autograd and autocast. Each package links to this file."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._checks import FLOATS
from ._versions import is_exporting


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an op on these tensors. Ops skip their autograd node, and its cost, if not."""
    if forward_ad._current_level >= 0 and any(
        isinstance(t, Tensor) and forward_ad.unpack_dual(t)[1] is not None for t in tensors
    ):
        raise NotImplementedError("moekit's kernels have no forward-mode derivative")
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return not is_exporting()  # which would keep a node's forward and lose its backward
    return False


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses `create_graph`. torch's `once_differentiable` lets it pass, and may then leave terms out in silence."""

    @functools.wraps(backward)
    def run(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise NotImplementedError("this op of moekit's has no second derivative, so create_graph must be False")
        return backward(ctx, *gradients)

    return run


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Cast as for a linear layer. Anything but a tensor of floats is left for the checks to find."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    casts = [getattr(t, "dtype", None) in FLOATS and torch.is_autocast_enabled(t.device.type) for t in tensors]
    return tuple(t.to(torch.get_autocast_dtype(t.device.type)) if c else t for t, c in zip(tensors, casts, strict=True))


def pull_back(function: Callable[[Tensor], Tensor], x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """`function(x)`, and the gradient of `x`. It works in an operator of torch.compile's, which shuts autograd out."""
    x = x.detach().requires_grad_()
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        result = function(x)
    return result.detach(), torch.autograd.grad(result, x, gradient)[0]
