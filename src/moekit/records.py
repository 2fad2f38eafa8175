"""What the layer's passes hand to one another."""

from typing import Any, NamedTuple

from torch import Tensor

from moekit.projection import Projection
from moekit_gemm.gather import Gather


class Rows(NamedTuple):
    """What the passes use of the plan. Rows that come sorted have no slots, unless they have weights."""

    offsets: Tensor
    slot_of_row: Any
    row_of_slot: Any

    @property
    def tokens(self) -> Gather | None:
        return None if self.slot_of_row is None else Gather(self.slot_of_row, max(self.row_of_slot.shape[1], 1))


class Kept(NamedTuple):
    h: Any  # or the activation, if that is enough
    first: Any  # each projection's input times its factor `a`
    second: Any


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


def by_token(x: Tensor, *others: Any) -> list[Any]:
    """`x` and its slots' weights and ids, with one dimension of tokens."""
    return [t if x.ndim == 2 else t.reshape(x.shape[:-1].numel(), t.shape[-1]) for t in (x, *others)]
