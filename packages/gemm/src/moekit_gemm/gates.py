"""The gates: what a `Gate` means in PyTorch, and the same for both families of kernels.

A kernel holds `h`, the gate's input, as a tuple of blocks that lie side by side: two, or one if there is no up half.
It hands in its sigmoid, because the best one depends on the precision of the result.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from ._versions import clamp_passes_at_its_limit

_PASSES_AT_LIMIT = tl.constexpr(clamp_passes_at_its_limit())
_KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)
_ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "silu": lambda g, alpha: F.silu(g) if alpha == 1 else g * (alpha * g).sigmoid(),
    "gelu": lambda g, _: F.gelu(g),
    "gelu_tanh": lambda g, _: F.gelu(g, approximate="tanh"),
    "relu2": lambda h, _: F.relu(h).square(),
}


def _count_parts(activation: str) -> int:
    return 1 if activation == "relu2" else 2


count_parts = triton.constexpr_function(_count_parts)  # in Triton 3.9, a kernel sees a record's fields alone


class Gate(NamedTuple):
    """`activation(min(gate, clamp)) * (clip(up, -clamp, clamp) + beta)`. Call it on `h` [..., 2I] to get that.

    Attributes:
        activation: "silu", which is `g * sigmoid(alpha * g)`; "gelu"; or "gelu_tanh". Or "relu2", which is
            `relu(h) ** 2` of an `h` [..., I] with no up half, and takes no other setting.
        clamp_after: limit the activation, and not its input.
        interleaved: gate and up alternate in `h`, gate first. Otherwise the gate is its first half.
    """

    activation: str = "silu"
    alpha: float = 1.0
    beta: float = 0.0
    clamp: float | None = None
    clamp_after: bool = False
    interleaved: bool = False

    @property
    def parts(self) -> int:
        """Columns of `h` to each of the result."""
        return _count_parts(self.activation)

    def __call__(self, h: Tensor) -> Tensor:
        activate = _ACTIVATIONS[self.activation]
        if self.parts == 1:
            return activate(h, self.alpha)
        I = h.shape[-1] // 2
        gate, up = (h[..., ::2], h[..., 1::2]) if self.interleaved else (h[..., :I], h[..., I:])
        if self.clamp is None:
            gate = activate(gate, self.alpha)
        elif self.clamp_after:
            gate, up = activate(gate, self.alpha).clamp(max=self.clamp), up.clamp(-self.clamp, self.clamp)
        else:
            gate, up = activate(gate.clamp(max=self.clamp), self.alpha), up.clamp(-self.clamp, self.clamp)
        return gate * (up + self.beta if self.beta else up)


GATES = {"swiglu": Gate(), "geglu": Gate("gelu"), "geglu_tanh": Gate("gelu_tanh"), "relu2": Gate("relu2")}


def as_gate(gate: object, interleave: bool = False) -> Gate:
    """The argument `gate`, checked."""
    if isinstance(gate, str) and gate in GATES:
        return as_gate(GATES[gate], True) if interleave else GATES[gate]
    if not isinstance(gate, Gate):
        raise ValueError(f"gate must be one of {list(GATES)} or a Gate, got {gate!r}")
    gate = gate._replace(interleaved=True) if interleave else gate
    activation, alpha, beta, clamp, _, interleaved = gate
    if activation not in _ACTIVATIONS:
        raise ValueError(f"a gate's activation must be one of {list(_ACTIVATIONS)}, got {activation!r}")
    for number in alpha, beta, 1 if clamp is None else clamp:
        if not isinstance(number, int | float) or not -math.inf < number < math.inf:
            raise ValueError(f"a gate's alpha, beta and clamp must be finite Python numbers, got {gate}")
    if clamp is not None and clamp <= 0:
        raise ValueError(f"a gate's clamp must be positive or None, got {clamp}")
    if activation != "silu" and alpha != 1:
        raise ValueError(f"only 'silu' takes an alpha, got {gate}")
    if activation == "relu2" and (beta != 0 or clamp is not None or interleaved):
        raise ValueError(f"'relu2' has no up half, so it takes no beta, clamp or interleaving, got {gate}")
    return gate


@triton.jit
def activate(h: tl.tuple, G: tl.constexpr, sigmoid: tl.constexpr) -> tl.tensor:
    """The activation of fp32 `h`."""
    if len(h) == 1:
        positive = tl.maximum(h[0], 0.0, _KEEP_NAN)
        return positive * positive
    else:
        gate, up = gate_and_up(h, G)
        return _gated(gate, up, G, sigmoid)[0]


@triton.jit
def differentiate(kept: tl.tuple, da: tl.tensor, G: tl.constexpr, sigmoid: tl.constexpr) -> tl.tuple:
    """The activation, and the gradient of `h`. `kept` is the gate and up; or without an up half, the activation."""
    if len(kept) == 1:
        return kept[0], (2 * da * tl.sqrt(kept[0]),)
    else:
        a, by_gate, by_up = _gated(kept[0], kept[1], G, sigmoid)
        return a, as_stored((da * by_gate, da * by_up), G)


@triton.jit
def gate_and_up(h: tl.tuple, G: tl.constexpr) -> tl.tuple:
    """Threads hold adjacent columns, so neither this nor its inverse moves a value out of its register."""
    if G.interleaved:
        return tl.join(h[0], h[1]).permute(0, 2, 1).reshape(h[0].shape[0], h[0].shape[1], 2).split()
    else:
        return h


@triton.jit
def as_stored(parts: tl.tuple, G: tl.constexpr) -> tl.tuple:
    if G.interleaved:
        return tl.join(parts[0], parts[1]).reshape(parts[0].shape[0], 2, parts[0].shape[1]).permute(0, 2, 1).split()
    else:
        return parts


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, G: tl.constexpr, sigmoid: tl.constexpr) -> tl.tuple:
    """The activation, and its derivatives in `gate` and `up`. What a kernel does not use is compiled away."""
    if G.clamp is not None and not G.clamp_after:
        over = _beyond(gate, G.clamp)
        gate = tl.minimum(gate, G.clamp, _KEEP_NAN)
    share, slope = _share(gate, G, sigmoid)
    value, by_gate = gate * share, share + gate * slope
    if G.clamp is not None and G.clamp_after:
        over = _beyond(value, G.clamp)
        value = tl.minimum(value, G.clamp, _KEEP_NAN)
    by_up = value
    if G.clamp is not None:
        by_gate, by_up = tl.where(over, 0.0, by_gate), tl.where(_beyond(tl.abs(up), G.clamp), 0.0, value)
        up = tl.clamp(up, -G.clamp, G.clamp, _KEEP_NAN)
    if G.beta != 0:
        up += G.beta
    return value * up, by_gate * up, by_up


@triton.jit
def _beyond(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return x > LIMIT if _PASSES_AT_LIMIT else x >= LIMIT


@triton.jit
def _share(g: tl.tensor, G: tl.constexpr, sigmoid: tl.constexpr) -> tl.tuple:
    """Each activation passes a share of its input, from 0 to 1. This is that share, and its derivative."""
    if G.activation == "silu":
        s = sigmoid(G.alpha * g)
        return s, G.alpha * (s - s * s)
    elif G.activation == "gelu_tanh":
        square = tl.minimum(g * g, 1e4)  # long after the share has reached 0 or 1, and before it overflows
        s = sigmoid(g * (1.5957691216 + 0.0713548163 * square))
        return s, (1.5957691216 + 0.2140644488 * square) * (s - s * s)
    else:  # the normal distribution within 1e-7, by formula 26.2.17 of Abramowitz and Stegun
        base = 1 + 0.2316419 * tl.abs(g)  # whose reciprocal takes fewest instructions by way of its square
        density, t = tl.exp2(-1.3257480647 - 0.7213475204 * g * g), tl.rsqrt(base * base)
        series = 0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
        tail = density * t * series
        return tl.where(g < 0, tail, 1 - tail), density
