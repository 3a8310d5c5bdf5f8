"""What the ranks of a tensor-parallel group do together."""

from typing import Protocol

from torch import Tensor


class Collectives(Protocol):
    """Each is a function for `Ops.exchange`. Sums go in rank order, and every rank gets the same bits."""

    first_row: int  # Where this rank's attention group began among the rows that the last pass gathered.

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over this rank's attention group, which is the whole group except under DP attention."""

    def gather(self, x: Tensor) -> Tensor:
        """Under DP attention: the rows of every attention group, one group after the other."""

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sums such rows over the whole group, and gives those of this rank's attention group."""
