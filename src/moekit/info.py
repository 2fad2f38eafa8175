"""`moekit info`: what a bug report needs to say about the machine."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch
import triton

from moekit._runtime import target

PACKAGES = ["moekit", "moekit-routing", "moekit-permute", "moekit-gemm", "moekit-reduce"]
KERNELS = {
    "hopper": "Hopper and portable kernels, with tiles for {arch}",
    "portable": "portable kernels, with tiles for {arch}",
    "reference": "plain-PyTorch references",
}


def versions() -> dict[str, str]:
    """The versions of whatever is installed. Triton is asked itself, since its builds go by several names."""
    found = {
        "python": platform.python_version(),
        **{name: _installed(name) for name in PACKAGES},
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        **{name: _installed(name) for name in ("transformers", "peft")},
    }
    return {name: version for name, version in found.items() if version}


def _installed(name: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=name)), None)


def lines() -> Iterator[str]:
    """The report. Versions come first, so that they are printed even if a card cannot be reached."""
    yield f"system: {platform.platform()}"
    yield f"source: {Path(__file__).parent}"
    for name, version in (dict.fromkeys(["python", *PACKAGES], "not installed") | versions()).items():
        yield f"{name}: {version}"
    if override := os.environ.get("MOEKIT_TARGET"):
        yield f"MOEKIT_TARGET: {override}"
    yield f"cpu: {_kernels(torch.device('cpu'))}"
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        facts = f"capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        yield f"cuda:{index}: {card.name} ({facts}): {_kernels(torch.device('cuda', index))}"
    if not torch.cuda.device_count():
        yield "GPU: torch sees none"


def _kernels(device: torch.device) -> str:
    chosen = target(device)
    return KERNELS[chosen.family].format(arch=chosen.arch)
