"""The weighted sum of each token's expert outputs, with optional scales and FP8 output."""

from ._reduce import reduce_fused
from ._rows import MAX_CHOICES

__all__ = ["MAX_CHOICES", "reduce_fused"]
