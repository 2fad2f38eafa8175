"""Grouped matrix products for Mixture-of-Experts layers."""

from . import backend, reference
from .backend import differentiable_gmm as gmm
from .gates import Gate
from .ops import grouped_mm, grouped_weight_grad

__all__ = ["Gate", "backend", "gmm", "grouped_mm", "grouped_weight_grad", "reference"]
