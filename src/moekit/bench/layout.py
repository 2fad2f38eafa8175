"""Rows in expert order, as plain torch moves them: the reference and the floor of every permute and reduce."""

from typing import NamedTuple

from torch import Tensor

from moekit.bench.peers import torch_plan


class Layout(NamedTuple):
    row_of_slot: Tensor  # [T, K]; -1 for a slot with no row
    rows: int  # with padding

    @classmethod
    def of(cls, ids: Tensor, room: Tensor) -> "Layout":
        """Expert e has `room[e]` rows, for its first slots. A slot with id -1 has no row."""
        _, offsets, _, place = torch_plan(ids, len(room))
        rank = place - offsets[:-1][ids]
        row = (room.cumsum(0) - room)[ids] + rank
        return cls(row.where((ids >= 0) & (rank < room[ids]), -1).int(), int(room.sum()))

    def gather(self, x: Tensor) -> Tensor:
        tokens, choices = (self.row_of_slot >= 0).nonzero(as_tuple=True)
        return x.new_zeros(self.rows, x.shape[1]).index_put((self.row_of_slot[tokens, choices],), x[tokens])

    def scatter(self, y: Tensor, weights: Tensor) -> Tensor:
        tokens, choices = (self.row_of_slot >= 0).nonzero(as_tuple=True)
        terms = (
            y.flatten(0, -2)[self.row_of_slot[tokens, choices]]
            * weights.view_as(self.row_of_slot)[tokens, choices, None]
        )
        return terms.new_zeros(len(self.row_of_slot), y.shape[-1]).index_add(0, tokens, terms)

    # How many rows each op must read or write. Padding and tokens with no row are written but never read.

    def gather_traffic(self) -> int:
        return int((self.row_of_slot >= 0).any(1).sum()) + self.rows

    def scatter_traffic(self) -> int:
        return self.filled() + len(self.row_of_slot)

    def scatter_backward_traffic(self) -> int:
        return self.gather_traffic() + self.filled()  # the weights' gradient reads the rows again

    def filled(self) -> int:
        return int((self.row_of_slot >= 0).sum())
