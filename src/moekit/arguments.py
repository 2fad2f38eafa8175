"""The types of the layer's arguments, and the checks that they fit one another."""

from collections.abc import Callable

from torch import Tensor

from moekit._checks import FLOATS, INDICES, check, check_int
from moekit._replay import replayed
from moekit.projection import LoRA, Projection
from moekit.records import Rows
from moekit_gemm.gates import Gate, as_gate
from moekit_gemm.ops import MAX_ROWS
from moekit_reduce import MAX_CHOICES
from moekit_routing import MAX_EXPERTS

Activation = Gate | Callable[[Tensor], Tensor]
Norm = Callable[[Tensor, Tensor], Tensor]
Adapters = tuple[LoRA | None, LoRA | None]


def checked_gate(gate: str | Activation, interleaved: bool = False) -> Activation:
    if isinstance(gate, Gate) or not callable(gate):
        return as_gate(gate, interleaved)
    if interleaved:
        raise ValueError("interleaved must be False when gate is a function, which gets the columns as they are")
    return gate


@replayed
def check_layer(
    x: Tensor, weights: Tensor | None, index: Tensor | Rows, first: Projection, second: Projection, gate: Gate | None
) -> None:
    """`gate` is None for a caller's function, which may take any width."""
    like_x = [x.dtype], x.device
    check("down", second.weight, ("E", "H", "I"), device=x.device)
    if (dtype := second.weight.dtype) != x.dtype:
        raise TypeError(f"x and the experts' weights must have one dtype outside autocast, got {x.dtype} and {dtype}")
    E, H, I = second.weight.shape
    if not 1 <= E <= MAX_EXPERTS:
        raise ValueError(f"down must hold from 1 to {MAX_EXPERTS} experts, got {list(second.weight.shape)}")
    if x.ndim == 0 or x.shape[-1] != H:
        raise ValueError(
            f"x [..., H] and down [E, H, I] must agree on H, got {list(x.shape)} and {[E, H, I]}. "
            "For weights that are stored as [E, in, out], pass their .mT"
        )
    width = "any" if gate is None else gate.parts * I if first.up is None else I
    check("gate_up", first.weight, (E, width, H), *like_x)
    if first.up is not None:
        check("the up half of gate_up", first.up, first.weight.shape, *like_x)
    for name, part in ("gate_up_bias", first), ("down_bias", second):
        if part.bias is not None:
            check(name, part.bias, (E, part.width), *like_x)
    if not isinstance(index, Rows):
        check("ids", index, (*x.shape[:-1], "K"), INDICES, x.device)
        check_int("K, the slots of a token,", index.shape[-1], 0, MAX_CHOICES)
        check("weights", weights, index.shape, FLOATS, x.device)  # type: ignore[arg-type]
    check_int("the number of rows", x.shape[0] if isinstance(index, Rows) else index.numel(), 0, MAX_ROWS)
