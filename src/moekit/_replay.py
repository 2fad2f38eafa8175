"""Takes an op's Python out of all but its first calls on tensors of one description. Each package links to this file.

What an op checks, allocates and launches follows from its tensors' shapes, strides and dtypes. So that is worked out
once and kept as a recipe, which holds no tensor and no address.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from operator import call, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only

from ._runtime import has_kernels, on_stream, switches

_MOST_RECIPES = 2048  # of one function; about 3 KB each
_PLAIN = {bool, int, float, str}


class Recording(NamedTuple):
    """What a function has done so far.

    A launch is a callable and its arguments. Among them, `...` stands for the stream, and a partial for its result on
    the address of its first argument.
    """

    buffers: list[Tensor]
    launches: list[tuple[Any, ...]]


# Every package's copy of this module has the same two, so that one recipe can span them all.
current = vars(sys).setdefault("_moekit_recording", ContextVar("recording", default=None))
rehearsing = vars(sys).setdefault("_moekit_rehearsing", ContextVar("rehearsing", default=False))


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, in a way that a recipe can repeat."""
    return _noted(torch.empty(size=shape, dtype=dtype or like.dtype, device=like.device))


def empty_like(like: Tensor) -> Tensor:
    return _noted(torch.empty_like(like))


def _noted(buffer: Tensor) -> Tensor:
    if not is_compiling() and (recording := current.get()):
        recording.buffers.append(buffer)
    return buffer


def replayed[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Follow a recipe in place of `function`, from its third call on like arguments.

    What `function` does must not depend on its tensors' values or addresses, or on autograd's state. It must write to
    its arguments, and to what it has from `empty`, by `launch` alone. If it launches on any other tensor, such as a
    contiguous copy, or returns one, it gets no recipe and just runs every time.
    """
    recipes: dict[tuple[Any, ...], _Recipe | str] = {}

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_compiling() or torch._C._are_functorch_transforms_active():  # their tensors have no address
            return function(*args, **kwargs)
        tensors: list[Tensor] = []
        try:
            key = switches(), _describe((*args, *kwargs.items()) if kwargs else args, tensors)
            recipe = recipes.get(key)
        except _LazyZeros:
            args, kwargs = tree_map_only(Tensor, _with_memory, (args, kwargs))
            return function(*args, **kwargs)
        except TypeError:  # an argument of the wrong type, which the function's checks will name
            return function(*args, **kwargs)
        # A dispatch mode, as in selective checkpointing, must see the same operators at every call.
        if current.get() or rehearsing.get() or torch._C._len_torch_dispatch_stack() or recipe == "none":
            return function(*args, **kwargs)
        if isinstance(recipe, _Recipe):
            return on_stream(recipe.device, recipe.follow, tensors)
        if recipe is None:  # many token counts come only once, and are not worth a recipe
            result = function(*args, **kwargs)
            if len(recipes) >= _MOST_RECIPES:
                recipes.clear()
            recipes[key] = "due" if has_kernels(tensors[0]) else "none"
            return result
        context, recording = copy_context(), Recording([], [])
        context.run(current.set, recording)
        result = context.run(function, *args, **kwargs)
        try:
            recipes[key] = _Writer(tensors, recording).recipe(result)
        except LookupError:
            recipes[key] = "none"
        return result

    return run


class _LazyZeros(Exception):
    """Autograd passes on a gradient that it knows to be zero, as that of `sgn`, in a tensor without memory."""


def _with_memory(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(tensor.shape) if tensor._is_zerotensor() else tensor


def _describe(args: tuple[Any, ...], tensors: list[Tensor]) -> tuple[Any, ...]:
    """All that a recipe may depend on. The tensors among `args` are added to `tensors`."""
    key: list[Any] = []
    for arg in args:
        if arg is None:
            key.append(None)
        elif type(arg) in _PLAIN:
            key += type(arg), arg
        elif isinstance(arg, Tensor):
            if not (address := arg.data_ptr()) and arg.numel() and not arg.is_meta and has_kernels(arg):
                if arg._is_zerotensor():
                    raise _LazyZeros
                raise ValueError(
                    f"a {type(arg).__name__} of shape {list(arg.shape)} has no memory for the kernels to use. "
                    "Pass a DTensor's to_local(), an asynchronous collective's wait(), or an unsharded parameter"
                )
            tensors.append(arg)
            key += arg.shape, arg.stride(), arg.dtype, arg.device, address % 16
        else:
            key += type(arg), _describe(arg, tensors) if isinstance(arg, tuple) else arg
    return tuple(key)


_Step = tuple[int, Callable[..., Any] | None, Callable[..., Any]]


class _Recipe(NamedTuple):
    """A straight-line program over a list of values: the inputs and buffers, their addresses, the stream, the `rest`.

    Each step picks some of the values, calls its function on them, if it has one, and puts the result in its own place
    among them.
    """

    device: torch.device
    buffers: list[Callable[[], Tensor]]
    rest: list[Any]
    steps: list[_Step]
    result: int

    def follow(self, tensors: list[Tensor], stream: int | None) -> Any:
        tensors += map(call, self.buffers)
        values = [*tensors, *map(Tensor.data_ptr, tensors), stream, *self.rest]
        for place, function, pick in self.steps:
            values[place] = pick(values) if function is None else function(*pick(values))
        return values[self.result]


class _Writer:
    """Turns a recording into a recipe. Each other method returns the place at which the recipe will have a value."""

    def __init__(self, inputs: list[Tensor], recording: Recording) -> None:
        self.tensors, self.recording = inputs + recording.buffers, recording
        self.rest: list[Any] = []
        self.steps: list[_Step] = []

    def recipe(self, result: Any) -> _Recipe:
        for start, *args in self.recording.launches:
            self.step(start, *(self.rebuild(arg, self.address) for arg in args))
        buffers = list(map(_allocator, self.recording.buffers))
        return _Recipe(self.tensors[0].device, buffers, self.rest, self.steps, self.rebuild(result, self.view))

    def rebuild(self, value: Any, leaf: Callable[[Tensor], int]) -> int:
        if isinstance(value, Tensor):
            return leaf(value)
        if value is ...:
            return 2 * len(self.tensors)
        if isinstance(value, functools.partial):
            return self.step(value.func, *(self.rebuild(arg, leaf) for arg in value.args))
        if isinstance(value, tuple) and any(isinstance(item, Tensor | tuple) for item in value):
            plain = type(value) is tuple or (leaf == self.address and self.tensors[0].is_cuda)  # launches need no names
            return self.step(None if plain else type(value), *(self.rebuild(item, leaf) for item in value))
        return self.constant(value)

    def origin(self, tensor: Tensor) -> int:
        """Raises LookupError unless exactly one input or buffer starts where `tensor` does, with its dtype."""
        start = tensor.data_ptr()
        found = [i for i, other in enumerate(self.tensors) if other.data_ptr() == start]
        if len(found) != 1 or self.tensors[found[0]].dtype != tensor.dtype:
            raise LookupError
        return found[0]

    def address(self, tensor: Tensor) -> int:
        """Triton takes addresses faster than tensors, though its interpreter does not take them at all."""
        return self.origin(tensor) + (len(self.tensors) if tensor.is_cuda else 0)

    def view(self, tensor: Tensor) -> int:
        origin = self.origin(tensor)
        if tensor is self.tensors[origin]:
            return origin
        return self.step(Tensor.as_strided, origin, self.constant(tensor.shape), self.constant(tensor.stride()))

    def constant(self, value: Any) -> int:
        self.rest.append(value)
        return 2 * len(self.tensors) + len(self.rest)

    def step(self, function: Callable[..., Any] | None, *places: int) -> int:
        pick = itemgetter(*places) if len(places) > 1 else lambda values: (values[places[0]],)
        self.steps.append((place := self.constant(None), function, pick))
        return place


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    """That of `torch.compile`'s own programs, which skips the dispatcher and takes the current device."""
    allocate = getattr(torch._C._dynamo.guards, f"_empty_strided_{like.device.type}")
    return functools.partial(allocate, tuple(like.shape), like.stride(), like.dtype)
