"""`moekit.experts` with each of its gates, layouts and biases, beside plain SwiGLU."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import moekit
from moekit import Gate, reference
from moekit.bench.check import check, widen
from moekit.bench.measure import Call, steady_us
from moekit.bench.report import Record, Table, progress
from moekit.bench.workload import Settings, Shape

_CLAMPED = Gate(alpha=1.702, beta=1.0, clamp=7.0)


def suite(settings: Settings) -> Iterator[Table]:
    for case, shape in settings.shapes.items():
        progress(f"gates, {case}")
        sizes = settings.fit(**shape._asdict())
        yield Table(case, sizes, list(_measure(settings, Shape(**sizes))))


def variants(settings: Settings, shape: Shape) -> dict[str, dict[str, Any]]:
    """Arguments for the layer. Without an up half, "relu2" makes two thirds as many multiplications."""
    T, H, I, E, K = shape
    weights, ids = settings.choices(T, E, K)
    gate_up, down = settings.expert_weights(E, 2 * I, H), settings.expert_weights(E, H, I)
    plain = {"x": settings.randn(T, H), "gate_up": gate_up, "down": down, "ids": ids, "weights": weights}
    biases = {"gate_up_bias": settings.randn(E, 2 * I), "down_bias": settings.randn(E, H)}
    changes: dict[str, dict[str, Any]] = {
        "swiglu": {},
        "clamped": {"gate": _CLAMPED},
        "clamped after": {"gate": Gate(clamp=7.0, clamp_after=True)},
        "geglu": {"gate": "geglu"},
        "geglu_tanh": {"gate": "geglu_tanh"},
        "relu2": {"gate": "relu2", "gate_up": settings.expert_weights(E, I, H)},
        "interleaved": {"interleaved": True},
        "biases": biases,
        "gpt-oss": {"gate": _CLAMPED, "interleaved": True, **biases},
    }
    return {name: plain | change for name, change in changes.items()}


def step(arguments: dict[str, Any], dy: Tensor) -> tuple[Tensor, ...]:
    """The output and every gradient, that of `x` first."""
    leaves = [t.requires_grad_() for t in tree_leaves(arguments) if torch.is_tensor(t) and t.is_floating_point()]
    out = moekit.experts(**arguments)
    return out, *torch.autograd.grad(out, leaves, dy)


def _measure(settings: Settings, shape: Shape) -> Iterator[Record]:
    cases, dy = variants(settings, shape), settings.randn(shape.T, shape.H)
    for name, arguments in cases.items():
        out, dx, *_ = step(arguments, dy)
        few = {key: value[:256] if key in ("x", "ids", "weights") else value for key, value in arguments.items()}
        few = tree_map_only(Tensor, widen, few)
        few["x"].requires_grad_()
        want = reference.experts(**few)
        check(f"the output with {name}", out[:256], want)
        check(f"the gradient of x with {name}", dx[:256], *torch.autograd.grad(want, few["x"], widen(dy[:256])))

    def compare(op: str, calls: list[Call]) -> list[Record]:
        times = steady_us(calls, settings.device, seconds=0.12)
        return [Record(op, name, us).against("swiglu", times[0]) for name, us in zip(cases, times, strict=True)]

    yield from compare("training step", [partial(step, arguments, dy) for arguments in cases.values()])
    with torch.no_grad():
        forwards = compare("forward", [partial(moekit.experts, **arguments) for arguments in cases.values()])
    yield from forwards
