"""The experts layer as users call it: on tokens and their choices, or on rows that are already sorted."""

import torch
from torch import Tensor

from moekit import fused, unfused
from moekit._autograd import autocast, needs_grad
from moekit._checks import FLOATS, INDICES, check
from moekit.arguments import Activation, Adapters, Norm, check_layer, checked_gate
from moekit.projection import Projection, projection
from moekit.records import Rows
from moekit_gemm.auxiliary import offsets_of
from moekit_gemm.gates import Gate


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    gate: str | Activation = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    lora: Adapters | None = None,
    norm: Norm | None = None,
) -> Tensor:
    """Send each token through the experts that it chose, and add their outputs with its weights. Returns [..., H].

    Sums are made in fp32 and in a fixed order, and nothing is read back from the device. Any strides will do.

    Args:
        x: [..., H]. It has one dtype with `gate_up` and `down`; under autocast, all three are cast.
        gate_up: [E, 2I, H], the gate half first; or [E, I, H] for a gate without an up half.
        down: [E, H, I].
        ids: [..., K]. A slot whose id is outside [0, E) adds nothing and gets no gradient.
        weights: [..., K], of any float dtype.
        gate: "swiglu", "geglu", "geglu_tanh", "relu2" or a `Gate`, which are fused; or any function that maps each row
            of the first product to I columns.
        interleaved: gate and up alternate in `gate_up` and its bias.
        gate_up_bias: [E, 2I], of any float dtype.
        down_bias: [E, H], which the weights multiply too.
        lora: a `LoRA` or None for each of `gate_up` and `down`. They are applied beside the weights, never merged.
        norm: `norm(rows, their ids)` runs on the experts' outputs before the weights. The gate is then not fused.
    """
    check("x", x, dtypes=FLOATS)
    x, gate_up, down = autocast(x, gate_up, down)
    first, second = _projections(x, gate_up, down, gate_up_bias, down_bias, lora)
    return _run(x, weights, ids, first, second, checked_gate(gate, interleaved), norm)


def sorted_experts(
    rows: Tensor,
    gate_up: Tensor | tuple[Tensor, Tensor],
    down: Tensor,
    offsets: Tensor | None = None,
    *,
    counts: Tensor | None = None,
    weights: Tensor | None = None,
    gate: str | Activation = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    lora: Adapters | None = None,
    norm: Norm | None = None,
) -> Tensor:
    """Send `rows` [R, H], which are grouped by expert, each through its own. Returns [R, H].

    Rows outside every group give zeros and get no gradient, whatever they hold. Arguments not listed are as for
    `experts`.

    Args:
        gate_up: as for `experts`; or a pair, gate and up, each [E, I, H]. A pair takes no LoRA and no interleaving.
        offsets: [E + 1], on the device. Expert e owns rows `offsets[e]` to `offsets[e + 1]`.
        counts: [E], on the device, in place of `offsets`: each expert owns that many rows, from the first on.
        weights: [R], to multiply the outputs.
    """
    gate, up = checked_gate(gate, interleaved), None
    if isinstance(gate_up, tuple | list):
        if len(gate_up) != 2 or (isinstance(gate, Gate) and (gate.interleaved or gate.parts != 2)):
            raise ValueError(f"a tuple gate_up must hold two halves for a gate that takes them whole, got {gate}")
        gate_up, up = gate_up
    check("down", down, ("E", "H", "I"))
    check("rows", rows, ("R", down.shape[1]), FLOATS)
    rows, matrix, up, down = autocast(rows, gate_up, up, down)
    if up is not None and lora and lora[0] is not None:
        raise ValueError("a LoRA for gate_up needs it as one tensor, got a pair")
    first, second = _projections(rows, matrix, down, gate_up_bias, down_bias, lora)
    offsets, own = _offsets(offsets, counts, down), None
    if weights is not None:
        check("weights", weights, rows.shape[:1], FLOATS, rows.device)
        own = torch.arange(rows.shape[0], device=rows.device)[:, None]
        own, weights = own.where((offsets[0] <= own) & (own < offsets[-1]), -1), weights[:, None]
    return _run(rows, weights, Rows(offsets, None, own), first._replace(up=up), second, gate, norm)


def _run(
    x: Tensor,
    weights: Tensor | None,
    index: Tensor | Rows,
    first: Projection,
    second: Projection,
    gate: Activation,
    norm: Norm | None,
) -> Tensor:
    if norm is not None and not callable(norm):
        raise TypeError(f"norm must be a function or None, got {norm!r}")
    if norm is not None or not isinstance(gate, Gate):
        check_layer(x, weights, index, first, second, gate if isinstance(gate, Gate) else None)
        return unfused.run(x, weights, index, first, second, gate, norm)
    run = fused.train if needs_grad(x, weights, *first, *second) else fused.infer
    return run(x, weights, index, first, second, gate)


def _projections(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    lora: Adapters | None,
) -> tuple[Projection, Projection]:
    if lora is None:
        lora = None, None
    elif not isinstance(lora, tuple | list) or len(lora) != 2:
        raise TypeError(f"lora must be a pair, for gate_up and for down, got {type(lora).__name__}")
    return projection("gate_up", x, gate_up, gate_up_bias, lora[0]), projection("down", x, down, down_bias, lora[1])


def _offsets(offsets: Tensor | None, counts: Tensor | None, down: Tensor) -> Tensor:
    if offsets is not None and counts is None:
        check("offsets", offsets, (down.shape[0] + 1,), INDICES, down.device)
        return offsets.contiguous()
    if counts is None or offsets is not None:
        raise TypeError("sorted_experts needs either offsets or counts, and not both")
    check("counts", counts, down.shape[:1], INDICES, down.device)
    return offsets_of(counts)
