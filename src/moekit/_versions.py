"""All that differs between the supported versions of Triton and torch. Each package links to this file."""

from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

# Renamed between Triton 3.6 and 3.9. New names come first: old ones remain as stubs that raise.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


def descriptor_encoder(driver_utils: Any) -> Any:
    return getattr(driver_utils, "fill_tma_descriptor_tiled", None) or driver_utils.fill_tma_descriptor


def is_exporting() -> bool:
    """In torch 2.11, `torch.compile` takes the public function of this name to be always true, so ask its flag."""
    return getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()


def clamp_passes_at_its_limit() -> bool:
    """Whether `torch.clamp` has a gradient there, as it does in torch 2.11 and not in 2.16."""
    with torch.inference_mode(False), torch.enable_grad():
        one = torch.ones((), device="cpu", requires_grad=True)
        node: Any = one.clamp(max=1).grad_fn  # called directly, since `backward` would start autograd's threads
        return bool(node(one))
