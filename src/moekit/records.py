"""What the layer's passes hand to one another."""

from typing import Any, NamedTuple

from torch import Tensor

from moekit.projection import Projection
from moekit_gemm.gather import Gather
from moekit_routing import plan


class Rows(NamedTuple):
    """What the passes use of the plan. Rows that come sorted have no slots, unless they have weights."""

    offsets: Tensor
    slot_of_row: Any
    row_of_slot: Any

    @staticmethod
    def of(index: "Tensor | Rows", experts: int) -> "Rows":
        """Those of the slots' ids, unless `index` holds them already."""
        return index if isinstance(index, Rows) else Rows(*plan(index, experts)[1:])

    @property
    def tokens(self) -> Gather | None:
        return None if self.slot_of_row is None else Gather(self.slot_of_row, max(self.row_of_slot.shape[1], 1))


class Kept(NamedTuple):
    h: Any  # or the activation, if that is enough
    early: Any  # the first projection's input times its factor `a`
    late: Any  # the same for the second


class Wanted(NamedTuple):
    """Which gradients to compute. By default, none."""

    x: bool = False
    weights: bool = False
    first: Projection = Projection(None)
    second: Projection = Projection(None)

    @property
    def needs_x(self) -> bool:
        return bool(self.first.weight or self.first.up or self.first.a)

    @property
    def needs_dh(self) -> bool:
        return self.x or any(self.first)

    @property
    def needs_h(self) -> bool:
        """The second projection's gradients follow from the activation, which is half the size."""
        return self.needs_dh or self.weights

    @property
    def needs_activation(self) -> bool:
        return bool(self.second.weight or self.second.a)


def pack(x: Any, weights: Any, kept: Kept, rows: Rows, first: Projection, second: Projection) -> list[Any]:
    """All that the backward pass needs, as the flat list that autograd saves."""
    return [x, weights, *kept, *rows, *first, *second]


def unpack(saved: list[Any]) -> tuple[Any, Any, Kept, Rows, Projection, Projection]:
    """The inverse of `pack`. It empties `saved`, so that the caller can free each tensor once it has served."""
    parts = saved[0], saved[1], Kept(*saved[2:5]), Rows(*saved[5:8]), Projection(*saved[8:13]), Projection(*saved[13:])
    saved.clear()
    return parts


def by_token(x: Tensor, *others: Any) -> list[Any]:
    """`x` and its slots' weights and ids, with one dimension of tokens."""
    return [t if x.ndim == 2 else t.reshape(x.shape[:-1].numel(), t.shape[-1]) for t in (x, *others)]
