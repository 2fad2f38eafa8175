"""Mixture-of-Experts kernels for PyTorch."""

from typing import TYPE_CHECKING, Any

from moekit import reference
from moekit.layer import experts, sorted_experts
from moekit.losses import balance_loss, z_loss
from moekit.projection import LoRA
from moekit.router import Routing
from moekit_gemm import Gate

if TYPE_CHECKING:
    from moekit.moe import MoE

__all__ = ["Gate", "LoRA", "MoE", "Routing", "balance_loss", "experts", "reference", "sorted_experts", "z_loss"]


def __getattr__(name: str) -> Any:
    if name != "MoE":
        raise AttributeError(f"module 'moekit' has no attribute {name!r}")
    from moekit.moe import MoE  # on first use, since importing DTensor takes half as long again as importing torch

    return MoE
