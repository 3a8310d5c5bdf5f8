"""All that a worker knows of the other ranks."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ledgerserve.model_executor.backends.ops import Batch
from ledgerserve.model_executor.layers.collectives import Collectives

Pass = Callable[[Batch], Tensor]


@dataclass(frozen=True)
class ParallelContext:
    host_bytes: int | None = None  # Its share of the available memory, where several ranks run on one machine.
    collectives: Collectives | None = None
    around: Callable[[Pass], Pass] = lambda run: run  # Wraps the target's pass, which runs once in a step with rows.


SINGLE_RANK = ParallelContext()
