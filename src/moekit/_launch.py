"""Starts kernels, each as the one before it ends. Each package links to this file."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from itertools import chain
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton._C.libtriton import native_specialize_impl
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.compiler import make_backend
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime import driver

from ._replay import current, rehearsing
from ._runtime import on_stream
from ._versions import descriptor_encoder


@triton.jit
def wait_for_inputs() -> None:
    """From Hopper on, `launch` starts a kernel as the last one ends. So every program must call this.

    Until then, it may rely on and write only memory that no unfinished kernel uses.
    """
    if launches_overlap():
        gdc_wait()


@triton.jit
def start_next_kernel() -> None:
    """Only for short, light kernels: beside a large one, the next kernel's programs crowd on a few multiprocessors."""
    if launches_overlap():
        gdc_launch_dependents()


@triton.constexpr_function
def launches_overlap() -> bool:
    return tl.target_info.cuda_capability_geq(9)


def rehearse(device: torch.device, function: Callable[[], Any]) -> None:
    """Call `function` with launches that run nothing, and compile side by side the kernels that they lack."""

    def run() -> None:
        rehearsing.set(True)
        threads = ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,))  # for `launches_overlap`
        with threads, triton.AsyncCompileMode(threads), torch.no_grad(), _disable_current_modes():
            function()

    Context().run(run)  # so that no setting outlives an interrupt


_binaries: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any, programs: int, device: torch.device, *args: Any, descriptors: tuple[Any, ...] = (), **constants: Any
) -> None:
    """Run `kernel[(programs,)](*descriptors, *args, **constants)` on `device` and its current stream.

    `constants` are the constexpr parameters, which come last, and compiler options such as `num_warps`. The grid has
    one axis, because the other two stop at 65,535; an empty one launches nothing.
    """
    if programs == 0:
        return
    constants["enable_fp_fusion"] = True
    if device.type != "cuda":
        start = functools.partial(kernel[(programs,)], **constants), *descriptors, *args
    elif binary := _binary(kernel, device.index, descriptors, args, constants):
        header = binary.run, programs, 1, 1, ..., binary.function, binary.metadata, None, None, None
        compiled_in = [None] * (len(kernel.params) - len(descriptors) - len(args))
        start = *header, *_spelled_out(descriptors, binary.encodings), *args, *compiled_in
    if not rehearsing.get():
        on_stream(device, _start, start)
        if recording := current.get():
            recording.launches.append(start)


def _start(start: tuple[Any, ...], stream: int | None) -> None:
    run, *args = start
    for i, arg in enumerate(args):
        if arg is ...:
            args[i] = stream
        elif type(arg) is functools.partial:
            args[i] = arg.func(arg.args[0].data_ptr(), *arg.args[1:])
    run(*args)


class _Binary(NamedTuple):
    run: Any
    function: int
    metadata: Any
    encodings: list[dict[str, Any]]  # of its descriptors
    compiled: Any  # which keeps it loaded


def _binary(
    kernel: Any, index: int, descriptors: tuple[Any, ...], args: tuple[Any, ...], constants: dict[str, Any]
) -> Any:
    """The kernel, compiled and loaded; or in a rehearsal, perhaps None."""
    # Triton's dispatch costs as much as the launch itself, so look the binary up by what it was specialised on.
    key = (
        kernel.fn,
        index,
        native_specialize_impl(_backend(index), args, False, True, True),
        *constants.items(),
        *[d and (d.base.dtype, *d.block_shape) for d in descriptors],
    )
    if key not in _binaries:
        with torch.cuda.device(index):
            overlap = {"launch_pdl": True} if launches_overlap() else {}
            binary = kernel.warmup(*descriptors, *args, grid=None, **constants, **overlap)
            if not rehearsing.get():
                _binaries[key] = _load(binary, descriptors)
    return _binaries.get(key)


def _load(compiled: Any, descriptors: tuple[Any, ...]) -> _Binary:
    """Triton's launcher spells out TMA descriptors in slow Python, so this makes one that takes them spelled out."""
    run, encodings = compiled.run, getattr(compiled.metadata, "tensordesc_meta", [])
    if encodings:
        types = list(compiled.src.signature.values())
        types[: len(descriptors)] = chain.from_iterable(
            ["nvTmaDesc", *["i32"] * len(d.shape), *["i64"] * len(d.shape)] if d else ["constexpr"] for d in descriptors
        )
        source = SimpleNamespace(signature=dict(enumerate(types)))
        run = driver.active.launcher_cls(source, compiled.metadata._replace(tensordesc_meta=None))
    return _Binary(run, compiled.function, compiled.packed_metadata, encodings, compiled)


def _spelled_out(descriptors: tuple[Any, ...], encodings: list[dict[str, Any]]) -> Iterator[Any]:
    """Each descriptor as a call that encodes it, then its shape and its strides."""
    remaining = iter(encodings)
    for d in descriptors:
        if d is None:
            yield None
        else:
            how, encode = next(remaining), descriptor_encoder(driver.active.utils)
            element = how["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[how["elem_type"]]
            settings = how["swizzle"], *element, how["block_size"], d.shape, d.strides, 0
            yield from (functools.partial(encode, d.base, *settings), *d.shape, *d.strides)


@functools.cache
def _backend(index: int) -> Any:
    with torch.cuda.device(index):
        return make_backend(driver.active.get_current_target())
