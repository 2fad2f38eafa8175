"""Mixture-of-Experts kernels for PyTorch."""

from moekit import reference
from moekit.layer import experts

__all__ = ["experts", "reference"]
