"""`moekit.experts` beside its peers and the bound: the same matrix products, perfectly balanced, and nothing else."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import moekit
from moekit import reference
from moekit.bench.check import check, widen
from moekit.bench.measure import Call, burst_us, memory_mib, steady_us
from moekit.bench.peers import PEERS, reason
from moekit.bench.report import Record, Table, progress
from moekit.bench.workload import Settings, Shape


class Inputs(NamedTuple):
    x: Tensor
    gate_up: Tensor
    down: Tensor
    ids: Tensor
    weights: Tensor

    def step(self, forward: Call, dy: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(), (self.x, self.gate_up, self.down, self.weights), dy)


def suite(settings: Settings) -> Iterator[Table]:
    for case, shape in settings.shapes.items():
        sizes = settings.fit(**shape._asdict())
        yield Table(case, sizes, _measure(settings, case, Shape(**sizes)))


def _measure(settings: Settings, case: str, shape: Shape) -> list[Record]:
    T, H, I, E, K = shape
    device = settings.device
    torch.manual_seed(0)  # a shape meets the same routing whatever ran before it
    weights, ids = settings.choices(T, E, K)
    x, dy = settings.randn(T, H), settings.randn(T, H)
    gate_up, down = settings.expert_weights(E, 2 * I, H), settings.expert_weights(E, H, I)
    inputs = Inputs(nn.Parameter(x), nn.Parameter(gate_up), nn.Parameter(down), ids, nn.Parameter(weights))
    forwards: dict[str, Call] = {"moekit": partial(moekit.experts, *inputs)}

    progress(f"layer, {case}: compiling and checking")
    first_us = burst_us(partial(inputs.step, forwards["moekit"], dy), device)
    want = _check(inputs, dy)
    remarks = [Record("first step", "moekit", first_us, note="includes compiling whatever Triton had not cached")]
    for name in settings.peers:
        progress(f"layer, {case}: checking {name}")
        try:
            forward = PEERS[name](*inputs)
            check("its output", forward(), want, x.dtype)
            inputs.step(forward, dy)
            forwards[name] = forward
        except Exception as error:
            remarks.append(Record("training step", name, note=reason(error)))

    progress(f"layer, {case}: timing")
    bound_step, bound_forward, share = bound(settings, shape, gate_up, down)

    def compare(op: str, calls: dict[str, Call], products: Call, flops: int) -> Iterator[Record]:
        *times, bound_us = steady_us([*calls.values(), products], device, seconds=0.3)
        for name, us in zip([*calls, "bound"], [*times, bound_us * share], strict=True):
            record = Record(op, name, us, tflops=flops / us / 1e6).against("bound", bound_us * share)
            if name in calls and device.type == "cuda":
                kept = memory_mib(forwards[name])[0] if torch.is_grad_enabled() else None
                record = record._replace(kept_mib=kept, peak_mib=memory_mib(calls[name])[1])
            yield record

    steps: dict[str, Call] = {name: partial(inputs.step, forward, dy) for name, forward in forwards.items()}
    records = list(compare("training step", steps, bound_step, 18 * T * K * H * I))
    with torch.no_grad():
        records += compare("forward", forwards, bound_forward, 6 * T * K * H * I)
    return records + remarks


def _check(inputs: Inputs, dy: Tensor) -> Tensor:
    """Check the output and every gradient, and return the reference's output.

    The reference takes eight experts at a time: a large model's weights and gradients would not fit in its precision.
    """
    out = moekit.experts(*inputs)
    dx, dgate_up, ddown, dweights = inputs.step(lambda: out, dy)
    x, weights = widen(inputs.x).requires_grad_(), widen(inputs.weights).requires_grad_()
    want, want_dx, want_dweights = torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(weights)
    for first in range(0, len(ddown), 8):
        some = slice(first, first + 8)
        gate_up, down = widen(inputs.gate_up[some]).requires_grad_(), widen(inputs.down[some]).requires_grad_()
        part = reference.experts(x, gate_up, down, inputs.ids - first, weights.to(x.dtype))
        grads = torch.autograd.grad(part, (x, gate_up, down, weights), widen(dy))
        want += part.detach()
        want_dx += grads[0]
        want_dweights += grads[3]
        check(f"the gradient of gate_up from expert {first} on", dgate_up[some], grads[1])
        check(f"the gradient of down from expert {first} on", ddown[some], grads[2])
    check("the output", out, want)
    check("the gradient of x", dx, want_dx)
    check("the gradient of weights", dweights, want_dweights, dx.dtype)
    with torch.no_grad():
        check("the output without gradients", moekit.experts(*inputs), want)
    return want


def bound(settings: Settings, shape: Shape, gate_up: Tensor, down: Tensor) -> tuple[Call, Call, float]:
    """The step's six products and the forward's two, as `torch.bmm`, and the share of their time that counts.

    Every expert gets the same whole number of rows, so the share is 1 only if the slots divide evenly.
    """
    T, H, I, E, K = shape
    busy = min(E, T * K)
    rows = round(T * K / busy)
    x, a, h = (settings.randn(busy, rows, width) for width in (H, I, 2 * I))
    gate_up, down = gate_up[:busy], down[:busy]
    operands = [(x, gate_up.mT), (a, down.mT), (x, down), (x.mT, a), (h, gate_up), (h.mT, x)]

    def multiply(count: int) -> None:
        for left, right in operands[:count]:
            torch.bmm(left, right)

    return partial(multiply, 6), partial(multiply, 2), T * K / (busy * rows)
