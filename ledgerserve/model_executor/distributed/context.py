"""All that a worker knows of the other ranks."""

from collections.abc import Callable
from dataclasses import dataclass

from ledgerserve.model_executor.backends.ops import RunPass
from ledgerserve.model_executor.layers.collectives import Collectives


@dataclass(frozen=True)
class ParallelContext:
    host_bytes: int | None = None  # Its share of the available memory, where several ranks run on one machine.
    collectives: Collectives | None = None
    around: Callable[[RunPass], RunPass] = lambda run: (
        run
    )  # Wraps the target's pass, which runs once in a step with rows.


SINGLE_RANK = ParallelContext()
