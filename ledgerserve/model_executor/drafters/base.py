"""The one interface of a drafter. Whatever it proposes, the output stays the same: only the speed depends on it."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import Batch, Ints
from ledgerserve.model_executor.memory_plan import Needs
from ledgerserve.model_executor.model import Model
from ledgerserve.model_executor.sampling.sampler import Sampler
from ledgerserve.model_executor.slots import Slots
from ledgerserve.model_executor.weights.checkpoint import Progress
from ledgerserve.protocol.step import NewSequence, StepPlan

Proposals = dict[int, list[int]]  # By row of the plan.


def known_tokens(plan: StepPlan, row: int) -> int:
    """Of a row that samples."""
    return plan.starts[row] + plan.counts[row]


class Drafter:
    """Making one checks its files and allocates nothing large. `load` and `start` follow, in that order.

    In a pipeline it runs on the first stage, where its proposals are needed first.
    """

    _slots: Slots
    _sampler: Sampler

    def __init__(self) -> None:
        self.backend: Backend[Any, Any] | None = None  # Its own, if it has a model.
        self.needs = Needs(0, 0, 0)
        self.warnings: list[str] = []

    def load(self, target: Model[Any, Any], progress: Progress) -> int:
        """Gives what its largest step needs on a device that can measure that, and else 0."""
        return 0

    def reload(self) -> None:
        """Makes the loading calls again, after its back end has released the weights."""

    def start(self, pages: int, slots: Slots, sampler: Sampler) -> None:
        self._slots, self._sampler = slots, sampler

    def draft_kv_pools(self) -> list[tuple[Tensor, range]]:
        """All that a page id indexes, as uint8 views [pages, heads, ...], and which heads those are."""
        return []

    def add(self, new: NewSequence) -> None:
        """After the slot has been filled."""

    def free_slot(self, slot: int) -> None:
        """While the slot still has its tokens."""

    @abstractmethod
    def propose(self, plan: StepPlan) -> Proposals:
        """Up to `depth` tokens for each of `plan.drafts` that has a depth. No earlier step is in flight.

        They may be placeholders from `Sampler.guess_unread`. It may overwrite a slot's tokens beyond the known ones.
        """
        raise NotImplementedError

    def follow(self, batch: Batch, ends: Ints, cursors: Ints) -> None:
        """After each of the target's passes, in their order. `batch.fed` has the hidden states that were captured.

        A row's positions from its end on held rejected proposals. Its next row will start at its cursor, which lags
        behind the end where a recurrent state does.
        """
