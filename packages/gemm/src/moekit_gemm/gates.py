"""The gates, each written once for the kernels and once in PyTorch.

A kernel's gate maps fp32 `gate` and `up` to the activation and its derivatives in both; what a kernel does not use is
compiled away. It is handed its sigmoid, because the best one depends on the precision of the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True, eq=False)
class Gate:
    reference: Callable[[Tensor, Tensor], Tensor]
    kernel: Any

    def __call__(self, h: Tensor) -> Tensor:
        """The reference on `h` [..., 2I], whose first half is the gate."""
        return self.reference(*h.unflatten(-1, (2, h.shape[-1] // 2)).unbind(-2))


@triton.jit
def _swiglu(gate: tl.tensor, up: tl.tensor, sigmoid: tl.constexpr) -> tl.tuple:
    s = sigmoid(gate)
    silu = gate * s
    return silu * up, up * (s + silu * (1 - s)), silu


GATES = {"swiglu": Gate(lambda gate, up: F.silu(gate) * up, _swiglu)}


def named(gate: str) -> Gate:
    if gate not in GATES:
        raise ValueError(f"gate must be one of {list(GATES)}, got {gate!r}")
    return GATES[gate]
