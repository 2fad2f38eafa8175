"""Starts kernels, each as the one before it ends. Each package links to this file."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import Any

import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton._C.libtriton import native_specialize_impl
from triton.compiler import make_backend
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime import driver

from ._replay import current, rehearsing
from ._runtime import on_stream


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
        header = binary.run, programs, 1, 1, ..., binary.function, binary.packed_metadata, None, None, None
        compiled_in = [None] * (len(kernel.params) - len(descriptors) - len(args))
        start = *header, *descriptors, *args, *compiled_in
    if not rehearsing.get():
        on_stream(device, _start, start)
        if recording := current.get():
            recording.launches.append(start)


def _start(start: tuple[Any, ...], stream: int | None) -> None:
    start[0](*[stream if item is ... else item for item in start[1:]])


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
                binary._init_handles()
                _binaries[key] = binary
    return _binaries.get(key)


@functools.cache
def _backend(index: int) -> Any:
    with torch.cuda.device(index):
        return make_backend(driver.active.get_current_target())
