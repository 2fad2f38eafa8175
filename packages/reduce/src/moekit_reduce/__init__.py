"""The weighted sum of each token's expert outputs, with optional scales and FP8 output."""

from ._reduce import reduce_fused

__all__ = ["reduce_fused"]
