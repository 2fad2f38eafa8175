"""The router's auxiliary losses. Each takes one `Routing` or several, skips padding, and returns an fp32 scalar."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from moekit.router import Routing

# A softmax of these is each score over the token's total, even where the scores themselves underflow.
_LOG_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits,
    "sigmoid": F.logsigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits.clamp(min=-80)).log() / 2,
}


def balance_loss(routings: Routing | Sequence[Routing], *, pooled: bool = False) -> Tensor:
    """`E * sum(f * P)`, where f is an expert's slots per token and P its mean probability. Only P has a gradient.

    By default, f is divided by K, P comes from the router's scores normalised to sum to 1, and the layers' losses are
    added: an even load gives 1 for each layer. With `pooled`, as in transformers, P comes from a softmax, and f and P
    are averaged over all layers before they are multiplied: an even load gives K.
    """
    layers = _checked(routings)
    if pooled:
        return _balance(layers, "softmax")
    return torch.stack([_balance([layer], layer.score) / layer.ids.shape[-1] for layer in layers]).sum()


def z_loss(routings: Routing | Sequence[Routing]) -> Tensor:
    """The mean over tokens of `logsumexp(logits) ** 2`, added over the layers."""
    means = [_token_mean([layer], lambda z: z.logsumexp(-1, keepdim=True).square()) for layer in _checked(routings)]
    return torch.cat(means).sum()


def _balance(layers: Sequence[Routing], score: str) -> Tensor:
    if len(sizes := {layer.counts.shape[0] for layer in layers}) > 1:
        raise ValueError(f"pooled layers must have the same number of experts, got {sorted(sizes)}")
    f = torch.stack([layer.counts for layer in layers]).sum(0) / _tokens(layers)
    return len(f) * (f * _token_mean(layers, lambda z: _LOG_SCORES[score](z).softmax(-1))).sum()


def _token_mean(layers: Sequence[Routing], of: Callable[[Tensor], Tensor]) -> Tensor:
    values = (of(layer.logits.float()).masked_fill(~layer.mask[..., None], 0) for layer in layers)
    return torch.stack([v.reshape(-1, v.shape[-1]).sum(0) for v in values]).sum(0) / _tokens(layers)


def _tokens(layers: Sequence[Routing]) -> Tensor:
    return torch.stack([layer.mask.sum() for layer in layers]).sum().clamp(min=1)


def _checked(routings: Routing | Sequence[Routing]) -> Sequence[Routing]:
    layers = [routings] if isinstance(routings, Routing) else list(routings)
    if not layers or not all(isinstance(layer, Routing) for layer in layers):
        raise TypeError(f"routings must be one Routing or more, got {[type(layer).__name__ for layer in layers]}")
    if torch.is_grad_enabled() and not all(layer.logits.requires_grad for layer in layers):
        raise ValueError(
            "routings must carry gradients, or the loss would train nothing. Checkpoint with use_reentrant=False, "
            "leave out frozen layers, and use torch.no_grad() for a loss that is only logged"
        )
    return layers
