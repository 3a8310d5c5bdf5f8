"""Samples each position as usual, and keeps proposals while they match."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ledgerserve.model_executor.backends.base import Backend, Mark
from ledgerserve.model_executor.backends.ops import Ints
from ledgerserve.model_executor.drafters.base import Proposals, known_tokens
from ledgerserve.model_executor.sampling.sampler import Sampled, Sampler
from ledgerserve.protocol.errors import Failure
from ledgerserve.protocol.sampling import Logprobs
from ledgerserve.protocol.step import StepPlan, StepResult, Verdict


@dataclass(slots=True)
class _Row:
    row: int
    slot: int
    known: int
    proposals: list[int]
    first: int  # Of its logits. It has one more than it has proposals.
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    failure: Failure | None = None

    def take(self, sampled: Sampled, indices: range) -> bool:
        """Takes the tokens at its next positions, and says whether it wants more."""
        for index in indices:
            if index in sampled.failures:
                # After a token, the next step meets the same failure, just as it would have without proposals.
                self.failure = None if self.tokens else sampled.failures[index]
                return False
            self.tokens.append(sampled.tokens[index])
            if index in sampled.logprobs:
                self.logprobs.append(sampled.logprobs[index])
            if len(self.tokens) > len(self.proposals) or self.tokens[-1] != self.proposals[len(self.tokens) - 1]:
                return False
        return True


class Verifier:
    def __init__(
        self, backend: Backend[Any, Any], logits: Callable[[Tensor, Ints], Tensor], sampler: Sampler, slice_rows: int
    ) -> None:
        """`logits` takes hidden states, and the slot of each one's sequence."""
        self._backend, self._logits, self._sampler, self._slice_rows = backend, logits, sampler, slice_rows

    def verify(self, plan: StepPlan, proposals: Proposals, hidden: Tensor, result: StepResult) -> Mark:
        """Fills in every row that samples, so that they all share one reading of the head. Gives what it waited for."""
        done = 0
        for rows, count in self._slices(plan, proposals):
            slots = np.array([row.slot for row in rows], np.int32).repeat([len(row.proposals) + 1 for row in rows])
            logits = self._logits(hidden[done : done + count], slots)
            done += count
            waiting = rows
            while waiting:
                waiting, reached = self._sample(waiting, logits, proposals)
            for row in rows:
                _record(row, result)
        return reached

    def _slices(self, plan: StepPlan, proposals: Proposals) -> Iterator[tuple[list[_Row], int]]:
        """Whole rows, and how many logits they have."""
        rows: list[_Row] = []
        count = 0
        for row in (row for row, samples in enumerate(plan.samples) if samples):
            proposed = proposals.get(row, [])
            if rows and count + len(proposed) >= self._slice_rows:
                yield rows, count
                rows, count = [], 0
            rows.append(_Row(row, plan.slots[row], known_tokens(plan, row), proposed, count))
            count += len(proposed) + 1
        yield rows, count

    def _sample(self, rows: list[_Row], logits: Tensor, proposals: Proposals) -> tuple[list[_Row], Mark]:
        """Gives the rows that are not done. Penalties and grammars advance by one verified token at a time."""
        wanted: list[tuple[int, int, int]] = []
        spans = []
        for row in rows:
            taken = len(row.tokens)
            end = taken + 1 if self._sampler.reads_tokens([row.slot]) else len(row.proposals) + 1
            spans.append(range(len(wanted), len(wanted) + end - taken))
            wanted += [(row.first + step, row.slot, row.known + step) for step in range(taken, end)]
        indices, slots, positions = np.array(wanted, np.int32).T.copy()
        own = logits if len(indices) == len(logits) else logits[self._backend.upload(indices)]
        drawing = self._sampler.draw(own, slots, positions)
        (reached := self._backend.mark()).wait()
        self._sampler.read_guesses(proposals.values())
        sampled = self._sampler.read(drawing)
        return [row for row, span in zip(rows, spans, strict=True) if row.take(sampled, span)], reached


def _record(row: _Row, result: StepResult) -> None:
    if row.failure is not None:
        result.failures[row.row] = row.failure
        return
    result.tokens[row.row] = row.tokens[0]
    if row.logprobs:
        result.logprobs[row.row] = row.logprobs[0]
    if row.proposals:
        result.verdicts[row.row] = Verdict(len(row.proposals), row.tokens[1:], row.logprobs[1:])
