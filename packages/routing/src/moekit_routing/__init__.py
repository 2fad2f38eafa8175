"""From router logits to weights, expert ids, and the plan that groups a batch's slots by expert."""

from ._plan import plan
from ._sort import Plan

__all__ = ["Plan", "plan"]
