"""One launch, as `products` hands it to a family of kernels or to the reference."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._runtime import cdiv
from .auxiliary import zeros
from .gates import Gate
from .gather import Gather


class Terms(NamedTuple):
    """What a product of rows adds to `rows @ w[e]`, inside its fp32 sum."""

    bias: Tensor | None = None  # [E, out], contiguous
    x: Tensor | None = None  # [rows, any], never gathered
    w: Tensor | None = None  # [E, any, out], to multiply those rows


class Job(NamedTuple):
    """A product of the rows of `x` with `b`, expert by expert. `products` says what each kind computes."""

    x: Tensor
    b: Tensor  # weights [E, in, out], or for a weight gradient, rows
    offsets: Tensor
    gather: Gather | None
    out: Tensor | None
    zero_spare_rows: bool = False
    terms: Terms = Terms()
    gate: Gate | None = None
    h: Tensor | None = None
    up: Tensor | None = None  # the up half, if `b` is only the gate half: both aligned, with the same strides
    dh: Tensor | None = None
    weights: Tensor | None = None  # makes this the gate's gradient
    wants_dweights: bool = False

    @property
    def over_rows(self) -> bool:
        """Whether the sum runs over an expert's rows, as in a weight gradient."""
        return self.b.ndim == 2

    @property
    def gated(self) -> bool:
        """Whether two columns of weights make one of the result."""
        return self.gate is not None and self.gate.parts == 2 and self.weights is None

    @property
    def experts(self) -> Tensor:
        """The [E, in, out] matrix, be it an operand or the result."""
        return self.out if self.out is not None and self.over_rows else self.b

    @property
    def rows(self) -> int:
        return (self.gather.slots if self.gather else self.x).shape[0]

    @property
    def width(self) -> int:
        """Of the result."""
        return self.b.shape[-1] // 2 if self.gated and self.up is None else self.b.shape[-1]

    @property
    def slot_count(self) -> int:
        return self.x.shape[0] * (self.gather.top_k if self.gather else 1)

    @property
    def groups(self) -> tuple[Tensor, int, int, int]:
        """The fields of `schedule.Groups`."""
        return self.offsets, self.offsets.shape[0] - 1, self.rows, int(self.zero_spare_rows)

    def tiles_down(self, height: int) -> int:
        """The most tiles of this height that one column of the result can take, over all experts."""
        _, experts, rows, spare = self.groups
        if self.over_rows:
            return experts * cdiv(self.x.shape[1], height)
        return min(rows, rows // height + experts + 2 * spare)

    def new_dweights(self, across: int) -> Tensor | None:
        """A share of each slot's gradient for every column of tiles. Slots in no row keep their zeros."""
        return zeros(self.x, across, self.slot_count, dtype=torch.float32) if self.wants_dweights else None
