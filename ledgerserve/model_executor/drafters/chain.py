"""What the drafters with a model share: each proposal is drawn as the target would draw it, and leads to the next."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import FAILED, Backend
from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.backends.ops import Batch, Ints
from ledgerserve.model_executor.drafters.base import Drafter, Proposals, known_tokens
from ledgerserve.model_executor.memory_plan import logits_slice_rows
from ledgerserve.model_executor.sampling.sampler import Sampler
from ledgerserve.model_executor.slots import Slots
from ledgerserve.protocol.step import StepPlan

# A token to which the draft gives probability q is accepted with about this chance + (1 - this chance) * q.
_BLIND_CHANCE = 0.25
_LEAST_CHANCE = 0.45  # Unless the depth is fixed, a chain ends once its chance of being accepted whole is below this.


@dataclass(slots=True)
class _Chain:
    slot: int
    known: int
    depth: int
    tokens: list[int] = field(default_factory=list)
    chance: float = 1.0


class ChainDrafter(Drafter):
    backend: Backend[Any, Any]

    def __init__(self, config: Config, target: ModelSpec, own: ModelSpec) -> None:
        super().__init__()
        self.backend, _ = choose_backend(config, own)
        self._vocab_size = target.vocab_size
        # A device would idle while the host read each proposal, which costs more than a chain that ends early saves.
        # But transformers' code needs the tokens themselves.
        self._leaves_unread = self.backend.asynchronous and target.implementation == "native"
        self._slice_rows = logits_slice_rows(target.vocab_size, dedicated=self.backend.dedicated_memory)
        self._least_chance = 0.0 if config.speculative_num_steps else _LEAST_CHANCE

    def start(self, pages: int, slots: Slots, sampler: Sampler) -> None:
        super().start(pages, slots, sampler)
        self.backend.allocate_kv(pages)

    def draft_kv_pools(self) -> list[tuple[Tensor, range]]:
        return [
            (view, range(shape.first_head, shape.first_head + shape.kv_heads))
            for row, shape in enumerate(self.backend.kv_shapes)
            for view in self.backend.kv_views(row)
        ]

    @abstractmethod
    def _logits(self, hidden: Tensor) -> Tensor:
        """Over the target's vocabulary, so that each token gets the target's noise."""
        raise NotImplementedError

    @abstractmethod
    def _advance(self, batch: Batch, continued: Ints) -> Tensor:
        """Computes one proposal for each row. `continued` are their places among the hidden states before."""
        raise NotImplementedError

    def _chain(self, plan: StepPlan, hidden: Tensor) -> Proposals:
        """`hidden` predicts the first proposal of each draft that has a depth."""
        by_row = {
            draft.row: _Chain(plan.slots[draft.row], known_tokens(plan, draft.row), draft.depth)
            for draft in plan.drafts
            if draft.depth
        }
        chains = list(by_row.values())
        unread = self._leaves_unread and not self._sampler.reads_tokens([chain.slot for chain in chains])
        going = self._extend(chains, hidden, unread=unread)
        with self._sampler.supposing([chains[index].slot for index in going]):
            while going:
                chains = [chains[index] for index in going]
                slots, starts = np.array([(c.slot, c.known + len(c.tokens) - 1) for c in chains], np.int32).T.copy()
                batch = self._slots.batch_of(slots, starts, np.ones_like(slots))
                going = self._extend(chains, self._advance(batch, np.array(going, np.int32)), unread=unread)
        return {row: chain.tokens for row, chain in by_row.items()}

    def _extend(self, chains: list[_Chain], hidden: Tensor, *, unread: bool) -> list[int]:
        """Adds a proposal to each, and gives the places of those that go on."""
        going = []
        for first in range(0, len(chains), self._slice_rows):
            part = slice(first, first + self._slice_rows)
            slots, positions = np.array([(c.slot, c.known + len(c.tokens)) for c in chains[part]], np.int32).T.copy()
            drawn = self._logits(hidden[part]), slots, positions
            if unread:
                guesses = [(placeholder, 0.0) for placeholder in self._sampler.guess_unread(*drawn)]
            else:
                guesses = self._sampler.guess(*drawn)
            for index, (token, logprob) in enumerate(guesses, first):
                if token == FAILED and not unread:
                    continue
                chain = chains[index]
                chain.tokens.append(token)
                chain.chance *= _BLIND_CHANCE + (1 - _BLIND_CHANCE) * math.exp(logprob)
                if len(chain.tokens) < chain.depth and chain.chance >= self._least_chance:
                    going.append(index)
        return going
