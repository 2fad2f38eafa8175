"""The fused layer: the choice of a path without gradients, and autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from moekit._autograd import first_order
from moekit._launch import rehearse
from moekit._replay import replayed
from moekit._trace import traceable
from moekit.arguments import check_layer
from moekit.backward import backward
from moekit.forward import fake_forward, forward
from moekit.projection import Projection
from moekit.records import Kept, Rows, Wanted, by_token, pack
from moekit_gemm import products
from moekit_gemm.gates import Gate
from moekit_reduce import reduce_fused


@traceable(lambda x, *_: x.new_empty(x.shape))
@replayed
def infer(x: Tensor, weights: Any, index: Any, first: Projection, second: Projection, gate: Gate) -> Tensor:
    """`index` is the slots' ids, or the `Rows` of an `x` that is sorted. Only then may `weights` be None."""
    check_layer(x, weights, index, first, second, gate)
    tokens, weights, index = by_token(x, weights, index)
    if isinstance(index, Tensor) and first.a is second.a is None and products.decodes(second.weight, index):
        matrices = first.weight.mT, second.weight.mT
        y, row_of_slot = products.decode(tokens, *matrices, index, gate, (first.bias, second.bias))
        out = reduce_fused(y, weights, row_of_slot)
    else:
        out = forward(tokens, weights, index, first, second, gate, Wanted())[0]
    return out if x.ndim == 2 else out.view(x.shape)


def train(x: Tensor, weights: Any, index: Any, first: Projection, second: Projection, gate: Gate) -> Tensor:
    if x.ndim == 2:
        return _Experts.apply(x, weights, *first, *second, index, gate)
    check_layer(x, weights, index, first, second, gate)  # before their shapes are lost
    tokens, weights, index = by_token(x, weights, index)
    return _Experts.apply(tokens, weights, *first, *second, index, gate).view(x.shape)


class _Experts(torch.autograd.Function):
    """Takes `x`, the slots' weights, the five fields of each `Projection`, the index and the gate."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor | None, *rest: Any) -> Tensor:
        first, second, (index, gate) = Projection(*rest[:5]), Projection(*rest[5:10]), rest[10:]
        needed = ctx.needs_input_grad
        wanted = Wanted(needed[0], needed[1], Projection(*needed[2:7]), Projection(*needed[7:12]))
        out, kept, rows = _forward(x, weights, index, first, second, gate, wanted)
        ctx.save_for_backward(*pack(x if wanted.needs_x else None, weights, kept, rows or index, first, second))
        ctx.settings = gate, wanted
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> Any:
        saved = list(ctx.saved_tensors)
        if not is_compiling():
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained, `saved` now holds the last reference to `h`
        return *backward(dy, saved, *ctx.settings), None, None


@traceable(fake_forward)
@replayed
def _forward(
    x: Tensor, weights: Any, index: Any, first: Projection, second: Projection, gate: Gate, wanted: Wanted
) -> tuple[Tensor, Kept, Rows | None]:
    check_layer(x, weights, index, first, second, gate)
    _compile_together(x, weights, index, first, second, gate, wanted)
    return forward(x, weights, index, first, second, gate, wanted)


_rehearsed: set[tuple[Any, ...]] = set()


def _compile_together(
    x: Tensor, weights: Any, index: Any, first: Projection, second: Projection, gate: Gate, wanted: Wanted
) -> None:
    """Before the first step of a kind, compile all its kernels at once. In turn, they could take a minute."""

    def step() -> None:
        out, kept, rows = forward(x, weights, index, first, second, gate, wanted)
        saved = pack(x, weights, kept, rows or index, first, second)
        del kept
        backward(out, saved, gate, wanted)

    layouts = (t if t is None else (t.shape, t.stride()) for t in (*first, *second))
    kind = x.dtype, x.shape[0].bit_length(), isinstance(index, Rows) or index.shape[1], *layouts, gate, wanted
    if x.is_cuda and kind not in _rehearsed:
        rehearse(x.device, step)
        _rehearsed.add(kind)
