"""Where an op runs: the family of kernels, the card's facts and the stream.

Each package links to this file, so that it is written once and no package imports another.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from triton._C.libtriton import getenv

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
    arch: str  # whose tiles are used
    hardware: str  # which is the same, unless MOEKIT_TARGET names another
    multiprocessors: int
    forced: bool = False  # the family was named, so it runs even where another would be faster

    def register_limit(self, count: int) -> dict[str, int]:
        """Options for the compiler. With no stated limit, ptxas spills a few registers to fit one more block."""
        return {"maxnreg": count} if self.hardware.startswith("sm_") else {}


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
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        hardware = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    elif named and (device.type != "cpu" or getenv("TRITON_INTERPRET") or not torch.cuda.is_available()):
        (hardware,) = named
    elif device.type == "cpu":
        return Target("reference", "cpu", "cpu", 0)
    else:
        raise ValueError(f"tensors must be on a CUDA or ROCm device or on the CPU, got {device}")
    (arch,) = named or [hardware]
    multiprocessors = ARCHITECTURES[arch][1] if named else card.multi_processor_count
    # Not "sm_90 or later": compiling wgmma for any other architecture aborts the process.
    hopper = arch == hardware == "sm_90" and "portable" not in words
    return Target("hopper" if hopper else "portable", arch, hardware, multiprocessors, bool(words - named))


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


# Triton's own versions of these two are callable from kernels, which makes them ten times slower on the host.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
