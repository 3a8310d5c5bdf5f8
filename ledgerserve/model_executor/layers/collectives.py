"""What the ranks of a tensor-parallel group do together."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ledgerserve.architectures.parts import Split


class Collectives(Protocol):
    """The first three are functions for `Ops.collective`. Every rank gets the same bits."""

    place: Split  # Among the ranks of its attention group.
    first_row: int  # Where this rank's attention group began among the rows that the last pass gathered.

    def all_reduce(self, *parts: Tensor) -> Tensor:
        """Of its shards. Gives the sum over its attention group, which is all shards except under DP attention."""

    def gather(self, x: Tensor) -> Tensor:
        """Under DP attention: the rows of every attention group, one group after the other."""

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sums such rows over the whole group, and gives those of this rank's attention group."""

    def gather_columns(self, x: Tensor) -> Tensor:
        """Those of each rank of the attention group, side by side."""

    def all_agree(self, verdict: bool) -> bool:
        """Whether it is true on every rank of the group. It waits, so it is for the start."""


def sum_in_order(parts: Sequence[Tensor]) -> Tensor:
    """In float32. Uses up the first."""
    total = parts[0].float()
    for part in parts[1:]:
        total += part
    return total.to(parts[0].dtype)
