"""What every op needs around its kernels: the target, the stream, and the care of its arguments and gradients.

Each package links to this file, so that it is written once and no package imports another.
"""

import functools
from collections.abc import Callable, Collection
from numbers import Integral
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from triton._C.libtriton import getenv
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
    forced: bool = False  # the family was named, so it runs even where another would be faster


def target(device: torch.device) -> Target:
    """The target for tensors on `device`.

    The environment variable MOEKIT_TARGET overrides it with a family, an architecture, or both, as in
    "sm_90,portable". In Triton's interpreter or without a GPU, naming an architecture sends CPU tensors to the kernels
    too, to be interpreted or only compiled.
    """
    return _target(device, getenv("MOEKIT_TARGET", ""))


def has_kernels(tensor: Tensor) -> bool:
    """Whether `tensor` goes to the kernels, and not to the references."""
    return isinstance(tensor, Tensor) and target(tensor.device).family != "reference"


def switches() -> tuple[str | None, bool]:
    """The settings that change what an op launches."""
    return getenv("MOEKIT_TARGET"), allows_tf32()


def allows_tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


@functools.cache
def _target(device: torch.device, override: str) -> Target:
    words = set(override.split(",")) - {""}
    named = words - {"hopper", "portable"}
    if len(named) > 1 or not named <= ARCHITECTURES.keys():
        raise ValueError(f"MOEKIT_TARGET takes 'hopper' or 'portable', and one of {[*ARCHITECTURES]}, got {override!r}")
    if named and (device.type != "cpu" or getenv("TRITON_INTERPRET") or not torch.cuda.is_available()):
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
    return Target("hopper" if hopper else "portable", arch, shared_memory, multiprocessors, words != named)


def on_stream(device: torch.device, function: Callable[[Any, int | None], Any], argument: Any) -> Any:
    """`function(argument, stream)`, with `device` made current, and its current stream. The CPU has none."""
    if (index := device.index) is None:
        return function(argument, None)
    previous = torch._C._cuda_getDevice()
    torch._C._cuda_setDevice(index)  # even if unchanged: a new thread has no context until then
    try:
        return function(argument, torch._C._cuda_getCurrentRawStream(index))
    finally:
        if previous != index:
            torch._C._cuda_setDevice(previous)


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
        isinstance(t, Tensor) and forward_ad.unpack_dual(t)[1] is not None for t in tensors
    ):
        raise NotImplementedError("moekit's kernels have no forward-mode derivative")
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return False


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses `create_graph`. torch's `once_differentiable` lets it pass, and may then leave terms out in silence."""

    @functools.wraps(backward)
    def run(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise NotImplementedError("this op of moekit's has no second derivative, so create_graph must be False")
        return backward(ctx, *gradients)

    return run


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Cast as for a linear layer. Anything but a tensor of floats is left for the checks to find."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    casts = [getattr(t, "dtype", None) in FLOATS and torch.is_autocast_enabled(t.device.type) for t in tensors]
    return tuple(t.to(torch.get_autocast_dtype(t.device.type)) if c else t for t, c in zip(tensors, casts, strict=True))


# Triton's own versions of these two are callable from kernels, which makes them ten times slower on the host.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
