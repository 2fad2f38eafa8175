"""Checks and times the small ops, for which device time and host time are both of interest."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from moekit.bench.check import check, widen
from moekit.bench.measure import Call, copy_rate, eager_us, graph_us
from moekit.bench.report import Record

Function = Callable[..., Any]


def _differentiate(function: Function, dy: Tensor, *inputs: Tensor) -> Call:
    leaves = [t.detach().requires_grad_() for t in inputs]
    return functools.partial(torch.autograd.grad, function(*leaves), leaves, dy, retain_graph=True)


class Op(NamedTuple):
    """moekit's `function` and its twin in plain torch. `bind(function, *inputs)` is the call to check and time."""

    name: str
    function: Function
    plain: Function
    inputs: tuple[Tensor, ...]
    bind: Callable[..., Call] = functools.partial

    def backward(self) -> "Op":
        """The backward pass alone, for a gradient of every input."""
        dy = torch.randn_like(self.function(*self.inputs))
        return self._replace(name=f"{self.name} backward", inputs=(dy, *self.inputs), bind=_differentiate)

    def beside_floor(self, moved_bytes: int) -> Record:
        """The floor is the time in which a plain copy moves as many bytes."""
        self._check()
        floor_us = moved_bytes / copy_rate(self.inputs[0].device)
        record = self._time("moekit", self.function)
        return record._replace(floor_us=floor_us).against("floor", floor_us)

    def beside_torch(self) -> list[Record]:
        self._check()
        ours, theirs = self._time("moekit", self.function), self._time("torch", self.plain)
        return [record.against("torch", theirs.time_us) for record in (ours, theirs)]

    def _check(self) -> None:
        got, want = self.bind(self.function, *self.inputs)(), self.bind(self.plain, *map(widen, self.inputs))()
        for result, reference in zip(tree_leaves(got), tree_leaves(want), strict=True):
            # A result is no more precise than the data that it was made from.
            coarsest = result.dtype if result.itemsize < self.inputs[0].itemsize else self.inputs[0].dtype
            check(self.name, result, reference, coarsest)

    def _time(self, implementation: str, function: Function) -> Record:
        bind, device = functools.partial(self.bind, function), self.inputs[0].device
        eager = eager_us(bind(*self.inputs), device)
        time_us = graph_us(bind, self.inputs) if device.type == "cuda" else eager
        return Record(self.name, implementation, time_us, eager_us=eager)
