"""What a router computes, in plain PyTorch: the specification of the kernels in `_top_k.py`."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional as F

from ._checks import check_int
from ._runtime import next_power_of_2

Score = Literal["softmax", "sigmoid", "sqrtsoftplus"]
GroupScore = Literal["top2", "max"]

MAX_EXPERTS = 4096  # a program holds a counter or a logit for each
EPSILON = 1e-20  # added to a sum of scores that may all underflow, as the models do


@dataclass(frozen=True)
class Router:
    """All that is fixed about a router. Kernels take it as one constexpr."""

    E: int
    k: int
    score: Score = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_score: GroupScore = "top2"
    ascending: bool = False  # a token's choices are in order of id, not of rank

    def __post_init__(self) -> None:
        check_int("the number of experts", self.E, 1, MAX_EXPERTS)
        choices_of = {"score": get_args(Score), "group_score": get_args(GroupScore), "normalize": (True, False)}
        for name, choices in choices_of.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {choices}, got {value!r}")
        if not isinstance(self.scale, int | float):
            raise TypeError(f"scale must be a number, got {self.scale!r}")
        if not math.isfinite(self.scale):
            raise ValueError(f"scale must be finite, got {self.scale}")
        check_int("groups", self.groups, 1, self.E)
        if self.E % self.groups:
            raise ValueError(f"groups must divide the {self.E} experts, got {self.groups}")
        check_int("top_groups", self.top_groups, 1, self.groups)
        check_int("k", self.k, 1, self.E // self.groups * self.top_groups)
        for name in "k", "groups", "top_groups":  # which may have come as NumPy's integers
            object.__setattr__(self, name, int(getattr(self, name)))

    @property
    def columns(self) -> int:
        """The experts, with the groups and their size padded to powers of two."""
        return next_power_of_2(self.groups) * next_power_of_2(self.E // self.groups)


checked_router = functools.lru_cache(typed=True)(Router)  # a model's routers are checked once, not at every step


def _best(values: Tensor, n: int) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)[..., :n]


def _scores(logits: Tensor, score: Score) -> Tensor:
    if score == "softmax":
        return logits.softmax(-1)
    if score == "sigmoid":
        return logits.sigmoid()
    softplus = F.softplus(logits)
    return softplus.masked_fill(softplus == 0, 0).sqrt()  # where it underflows, the gradient is 0 and not 0 * inf


def choose_reference(logits: Tensor, router: Router, bias: Tensor | None) -> Tensor:
    if bias is None and router.groups == 1:
        ids = _best(logits, router.k)
    else:
        merit = _scores(logits.float(), router.score) + (0 if bias is None else bias.float())
        grouped = merit.unflatten(-1, (router.groups, -1))
        leaders = grouped.gather(-1, _best(grouped, 2 if router.group_score == "top2" else 1))
        kept = _best(leaders.sum(-1), router.top_groups).sort().values
        candidates = torch.arange(router.E, device=logits.device).view(router.groups, -1)[kept].flatten(-2)
        ids = candidates.gather(-1, _best(merit.gather(-1, candidates), router.k))
    return ids.sort().values if router.ascending else ids


def top_k_reference(logits: Tensor, router: Router, bias: Tensor | None, ids: Tensor | None) -> tuple[Tensor, Tensor]:
    ids = choose_reference(logits.detach(), router, bias) if ids is None else ids.long()
    none = (ids < 0) | (ids >= router.E)
    at, logits = ids.masked_fill(none, 0), logits.float()
    if router.score != "softmax":
        weights = _scores(logits.gather(-1, at).masked_fill(none, -torch.inf), router.score)
        if router.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + EPSILON)
    elif router.normalize:
        weights = logits.gather(-1, at).masked_fill(none, -torch.inf).softmax(-1)
    else:
        weights = logits.softmax(-1).gather(-1, at)
    return (router.scale * weights).masked_fill(none, 0), ids.masked_fill(none, -1).int()
