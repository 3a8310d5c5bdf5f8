"""What the ranks of a tensor-parallel group do together."""

from typing import Protocol

from torch import Tensor


class Collectives(Protocol):
    """The first three are functions for `Ops.collective`. Every rank gets the same bits."""

    first_row: int  # Where this rank's attention group began among the rows that the last pass gathered.

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over this rank's attention group, which is the whole group except under DP attention."""

    def gather(self, x: Tensor) -> Tensor:
        """Under DP attention: the rows of every attention group, one group after the other."""

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sums such rows over the whole group, and gives those of this rank's attention group."""

    def gather_columns(self, x: Tensor) -> Tensor:
        """Those of each rank of the attention group, side by side."""

    def all_agree(self, verdict: bool) -> bool:
        """Whether it is true on every rank of the group. It waits, so it is for the start."""
