"""What every op needs around its kernels: the target, argument checks and the launch.

Each package links to this file, so that it is written once and no package imports another.
"""

import functools
import os
from collections.abc import Collection
from numbers import Integral
from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import forward_ad
from triton._C.libtriton import native_specialize_impl
from triton.compiler import make_backend
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime import driver

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int16, torch.int32, torch.int64)

# Bytes of shared memory per block, and the multiprocessors of a typical card.
ARCHITECTURES = {
    "sm_80": (166912, 108),
    "sm_86": (101376, 82),
    "sm_89": (101376, 128),
    "sm_90": (232448, 132),
    "sm_100": (232448, 148),
    "sm_120": (101376, 170),
    "gfx942": (65536, 304),
}


class Target(NamedTuple):
    """Which family of kernels runs, and the facts about the card from which their tiles follow."""

    family: Literal["hopper", "portable", "reference"]
    arch: str
    shared_memory: int
    multiprocessors: int


def target(device: torch.device) -> Target:
    """The target for tensors on `device`.

    The environment variable MOEKIT_TARGET overrides it with "portable", an architecture, or both, as in
    "sm_90,portable". Naming an architecture sends CPU tensors to the kernels too, to be interpreted or only compiled.
    """
    return _target(device, os.environ.get("MOEKIT_TARGET", ""))


@functools.cache
def _target(device: torch.device, override: str) -> Target:
    words = set(override.split(",")) - {""}
    named = words - {"portable"}
    if len(named) > 1 or not named <= ARCHITECTURES.keys():
        raise ValueError(f"MOEKIT_TARGET must be 'portable', one of {list(ARCHITECTURES)}, or both, got {override!r}")
    if named:
        (arch,) = named
        shared_memory, multiprocessors = ARCHITECTURES[arch]
    elif device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
        shared_memory = driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
        multiprocessors = card.multi_processor_count
    elif device.type == "cpu":
        return Target("reference", "cpu", 0, 0)
    else:
        raise ValueError(f"tensors must be on a CUDA or ROCm device or on the CPU, got {device}")
    # Not "sm_90 or later": compiling wgmma for any other architecture aborts the process.
    hopper = arch == "sm_90" and "portable" not in words
    return Target("hopper" if hopper else "portable", arch, shared_memory, multiprocessors)


def check(
    name: str,
    tensor: Tensor,
    shape: tuple[int | str, ...] | None = None,
    dtypes: Collection[torch.dtype] | None = None,
    device: torch.device | None = None,
) -> None:
    """Raise unless the argument `name` is such a tensor. A string in `shape` names a dimension of any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if shape is not None and not _fits(tensor.shape, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
    if dtypes is not None and tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} with the other arguments, got {tensor.device}")


def _fits(sizes: tuple[int, ...], shape: tuple[int | str, ...]) -> bool:
    if len(sizes) != len(shape):
        return False
    for size, wanted in zip(sizes, shape, strict=True):
        if not isinstance(wanted, str) and size != wanted:
            return False
    return True


def check_int(name: str, value: int, low: int, high: int = 2**31 - 1) -> int:
    """The argument `name` as a Python int, which is all that kernels take. Slots and rows are numbered in int32."""
    if not isinstance(value, int | Integral):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return int(value)


def overlaps(out: Tensor, *inputs: Tensor | None) -> bool:
    """Whether a kernel that writes `out` might overwrite one of its `inputs`, or another element of `out`."""
    start, end = _span(out)
    return 0 in out.stride() or any(t is not None and t.data_ptr() < end and start < _span(t)[1] for t in inputs)


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an op on these tensors. Ops skip their autograd node, and its cost, if not."""
    if forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t)[1] is not None for t in tensors
    ):
        raise NotImplementedError("moekit's kernels have no forward-mode derivative")
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


# Triton's own versions of these two are callable from kernels, which makes them ten times slower on the host.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@triton.jit
def wait_for_inputs() -> None:
    """Every kernel calls this before it touches memory. From Hopper on, `launch` starts it as the last one ends."""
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


_compiled: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any, programs: int, device: torch.device, *args: Any, descriptors: tuple[Any, ...] = (), **constants: Any
) -> None:
    """Run `kernel[(programs,)](*descriptors, *args, **constants)` on `device` and its current stream.

    `constants` are the constexpr parameters, which come last, and compiler options such as `num_warps`. The grid has
    one axis, because the other two stop at 65,535; an empty one launches nothing.
    """
    if programs == 0:
        return
    if device.type != "cuda":
        kernel[(programs,)](*descriptors, *args, **constants, enable_fp_fusion=True)
        return
    index, previous = device.index, torch._C._cuda_getDevice()
    torch._C._cuda_setDevice(index)  # even if unchanged: a new thread has no context until then
    try:
        # Triton's dispatch costs as much as the launch itself, so look the binary up by what it was specialised on.
        key = (
            kernel.fn,
            index,
            native_specialize_impl(_backend(index), args, False, True, True),
            *constants.items(),
            *[d and (d.base.dtype, *d.block_shape) for d in descriptors],
        )
        binary = _compiled.get(key)
        if binary is None:
            constants |= {"launch_pdl": True} if launches_overlap() else {}
            _compiled[key] = kernel[(programs,)](*descriptors, *args, **constants, enable_fp_fusion=True)
            return
        stream = torch._C._cuda_getCurrentRawStream(index)
        compiled_in = (None,) * (len(kernel.params) - len(descriptors) - len(args))
        header = (programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None)
        binary.run(*header, *descriptors, *args, *compiled_in)
    finally:
        if previous != index:
            torch._C._cuda_setDevice(previous)


@functools.cache
def _backend(index: int) -> Any:
    """Triton's compiler backend for the current device, whose index this is."""
    return make_backend(driver.active.get_current_target())
