"""Shows functions to `torch.compile` as opaque operators, at no cost to eager calls. Each package links to this file.

Checks, autograd functions and any PyTorch code around such a function are traced as they are written.
"""

import ast
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves, tree_map_only

from ._versions import is_exporting

_SCHEMA = "(str[] words, Tensor[] tensors, SymInt[] ints, float[] floats) -> Tensor[]"


def traceable[F: Callable[..., Any]](fake: Callable[..., Any]) -> Callable[[F], F]:
    """`fake` takes the function's arguments, and returns empty tensors with the shapes and strides of its results.

    Arguments are positional: tensors, numbers, strings, None, and plain or named tuples of those. The results are new
    tensors or None, also in tuples. The function changes no argument, and has no gradient of its own.
    """

    def decorate(function: F) -> F:
        package, _, module = function.__module__.partition(".")
        name = f"{package}::{module.strip('_')}_{function.__name__.strip('_')}"
        operator = torch.library.custom_op(name, _on_lists(function), mutates_args=(), schema=_SCHEMA)
        operator.register_fake(_on_lists(fake))
        operator.register_autograd(_refuse_gradient)

        @functools.wraps(function)
        def run(*args: Any) -> Any:
            if not is_compiling():
                return function(*args)
            lists: dict[str, list[Any]] = {"tensor": [], "int": [], "float": []}
            results = iter(operator(_flatten(args, lists), *lists.values()))
            return tree_map_only(Tensor, lambda _: next(results), fake(*args))

        return cast(F, run)

    return decorate


def _refuse_gradient(*_: Any) -> None:
    raise NotImplementedError(
        "moekit's ops have no gradient in a graph from torch.export, so run it under torch.no_grad()"
    )


def _flatten(value: Any, lists: dict[str, list[Any]]) -> list[str]:
    """Words that describe `value`. What may differ between calls of one graph is added to `lists`."""
    if isinstance(value, tuple):
        words = [f"{type(value).__module__} {type(value).__name__} {len(value)}"]
        return words + [word for item in value for word in _flatten(item, lists)]
    if isinstance(value, bool):  # perhaps a comparison of symbolic sizes, which only a branch turns into a value
        return ["=True" if value else "=False"]
    if value is None or isinstance(value, str):
        return [f"={value!r}"]
    kind = "tensor" if isinstance(value, Tensor) else "float" if isinstance(value, float) else "int"
    # Autograd must not see the operator, unless it is exported: then only `_refuse_gradient` stops a silent loss.
    lists[kind].append(value.detach() if kind == "tensor" and not is_exporting() else value)
    return [kind]


def _rebuild(words: Iterator[str], lists: dict[str, Iterator[Any]]) -> Any:
    word = next(words)
    if word in lists:
        return next(lists[word])
    if word[0] == "=":
        return ast.literal_eval(word[1:])
    module, name, length = word.split()
    return tuple.__new__(getattr(sys.modules[module], name), [_rebuild(words, lists) for _ in range(int(length))])


def _on_lists(function: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    def call(words: list[str], tensors: list[Tensor], ints: list[int], floats: list[float]) -> list[Tensor]:
        args = _rebuild(iter(words), {"tensor": iter(tensors), "int": iter(ints), "float": iter(floats)})
        return [leaf for leaf in tree_leaves(function(*args)) if leaf is not None]

    return call
