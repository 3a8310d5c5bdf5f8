"""All that a worker knows of the other ranks."""

from collections.abc import Callable
from dataclasses import dataclass

from ledgerserve.model_executor.backends.ops import RunPass
from ledgerserve.model_executor.layers.collectives import Collectives

Wrap = Callable[[RunPass], RunPass]


@dataclass(frozen=True)
class ParallelContext:
    host_bytes: int | None = None  # Its share of the available memory, where several ranks run on one machine.
    collectives: Collectives | None = None
    around: Wrap = lambda run: run  # For the target's pass, which runs once in a step with rows.
    around_draft: Wrap = lambda run: run  # For a pass of a head that the ranks share, which runs before that.


SINGLE_RANK = ParallelContext()
