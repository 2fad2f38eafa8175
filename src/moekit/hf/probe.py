"""Finds the `moekit.Gate` that equals a model's own gate. Names and configs hide clamps, so the gate is tried.

What is tried is a copy, made of the gate's code and the scalars that it reads. A gate that needs anything more, such
as a tensor that training may change, fails there and is not recognised. So the answer depends only on constants: it
can be cached, and `torch.compile` can work it out while tracing and guard on what it came from.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import _disable_current_modes

from moekit import Gate

_UNKNOWN = ()


def recognise(function: Callable[[Tensor], Tensor], gated: bool, I: int) -> Gate | None:
    """The `Gate` that equals `function` on rows of 2I features, or of I unless `gated`, if there is one."""
    recipe = _describe(function)
    if not torch.compiler.is_compiling():
        return _search(recipe, gated, I)
    fields = _search_while_tracing(recipe, gated, guard_scalar(I))
    return Gate(*fields) if fields else None


def _describe(thing: Any, depth: int = 3) -> Any:
    """A scalar or a plain function as it is; a module or its method as its code and the attributes that it names."""
    if isinstance(thing, (int, float)):
        return guard_scalar(thing) if torch.compiler.is_compiling() else thing
    if thing is None or isinstance(thing, (str, FunctionType, BuiltinFunctionType, functools.partial)):
        return thing
    if isinstance(thing, nn.Module) and not thing._forward_hooks and not thing._forward_pre_hooks:
        thing = thing.forward
    if not (depth and isinstance(thing, MethodType) and isinstance(thing.__self__, nn.Module)):
        return _UNKNOWN
    module, function = thing.__self__, thing.__func__
    names = [name for name in function.__code__.co_names if name in module.__dict__ or name in module._modules]
    return function, tuple([(name, _describe(getattr(module, name), depth - 1)) for name in names])


class _Copy:
    """Stands for the `self` of a method that `_describe` took apart."""

    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)  # an AttributeError would let `getattr` with a default pass over it


def _rebuild(recipe: Any) -> Any:
    if recipe == _UNKNOWN or getattr(recipe, "__closure__", None):
        raise LookupError("the gate has state that cannot be copied")
    if isinstance(recipe, functools.partial):
        keywords = {name: _rebuild(_describe(value, 0)) for name, value in recipe.keywords.items()}
        function, *args = (_rebuild(_describe(part, 0)) for part in (recipe.func, *recipe.args))
        return functools.partial(function, *args, **keywords)
    if not isinstance(recipe, tuple):
        return recipe
    copy = _Copy()
    vars(copy).update({name: _rebuild(value) for name, value in recipe[1]})
    return MethodType(_rebuild(recipe[0]), copy)


def _numbers(recipe: Any) -> Iterator[float]:
    if isinstance(recipe, tuple):
        for part in recipe:
            yield from _numbers(part)
    elif type(recipe) in (int, float):
        yield float(recipe)


def _candidates(numbers: list[float]) -> Iterator[Gate]:
    """The simplest come first, so that a clamp too large to act is left out."""
    clamps = [(None, False), *itertools.product([n for n in numbers if n > 0], (False, True))]
    activations = [("silu", 1.0), ("gelu_tanh", 1.0), ("gelu", 1.0), *(("silu", n) for n in numbers)]
    for (clamp, after), (activation, alpha), beta, interleaved in itertools.product(
        clamps, activations, dict.fromkeys([0.0, 1.0, *numbers]), (False, True)
    ):
        yield Gate(activation, alpha, beta, clamp, after, interleaved)


def _grid(gated: bool, I: int, interleaved: bool) -> Tensor:
    """Rows that pair every value with every other: both signs, zero, and sizes far past any clamp."""
    sizes = 2 ** torch.arange(-4, 32, dtype=torch.float64)
    sizes = torch.cat([sizes, 1.5 * sizes[3:8]])
    values = torch.cat([-sizes, sizes[:1] * 0, sizes])
    pairs = torch.cartesian_prod(values, values)
    rows = pairs[torch.arange(len(pairs) + -len(pairs) % I) % len(pairs)].view(-1, I, 2)
    return (rows if interleaved else rows.mT).flatten(1) if gated else rows[..., 0]


@functools.lru_cache(maxsize=1024)
def _search(recipe: Any, gated: bool, I: int) -> Gate | None:
    with _disable_current_modes(), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        grids = [_grid(gated, I, interleaved) for interleaved in (False, True)]
        try:
            results = [_rebuild(recipe)(h.clone()).double() for h in grids]
        except Exception:  # whatever the copy lacks, the model's own function has it
            return None
        # Formulas for GELU's tail cancel to different noise, which `up` then multiplies.
        noise = 1e-14 * (1 + grids[0][:, -I:].abs())
        for gate in _candidates(sorted(set(_numbers(recipe)))) if gated else [Gate("relu2")]:
            got, want = results[gate.interleaved], gate(grids[gate.interleaved])
            if got.shape == want.shape and ((got - want).abs() <= 1e-6 * want.abs() + noise).all():
                return gate
    return None


@torch.compiler.assume_constant_result
def _search_while_tracing(recipe: Any, gated: bool, I: int) -> tuple[Any, ...]:
    return tuple(_search(recipe, gated, I) or ())
