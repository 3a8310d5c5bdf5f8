"""One rank's part in its group's steps.

In a pipeline, a stage gets a step's proposals from the one before, then the hidden states, and then those that were
captured for a head. The last stage hands the captured ones back to the first, which has the drafter. With the phase
flip every stage has it, and gets them.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ledgerserve.architectures.parts import Shard
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import Batch, Extent, RunPass
from ledgerserve.model_executor.distributed.context import ParallelContext
from ledgerserve.model_executor.distributed.network import Network
from ledgerserve.model_executor.drafters.base import Proposals
from ledgerserve.model_executor.launched import LaunchedStep
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.errors import UnavailableError
from ledgerserve.protocol.groups import WINDOW
from ledgerserve.protocol.phase import Layout
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.protocol.step import PendingStep, StepPlan

T = TypeVar("T")

_NONE = np.zeros(0, np.int32)
_NO_ROWS = Batch(_NONE, _NONE, _NONE, _NONE, _NONE, np.zeros((WINDOW + 1, 1, 1), np.int32))


class ShardRunner:
    """Whatever happens on this rank alone, it makes the sends and collectives that the others count on, or raises."""

    _run_draft: RunPass

    def __init__(
        self, spec: ModelSpec, network: Network, host_bytes: int, load: Callable[[ParallelContext], Worker]
    ) -> None:
        self._spec, self.network = spec, network
        self._hold(spec.shard)
        self._recurrent = spec.state is not None
        self._fed: Tensor | None = None
        self._result: Tensor | None = None
        self._unended: deque[tuple[LaunchedStep, Tensor | None]] = deque()  # With what was captured, if it has all.
        collectives = network if self._shares_layers else None
        self.worker = load(ParallelContext(host_bytes, collectives, self._around, self._around_draft))
        if self.worker.flipping:
            self.take_layout("pp")

    def take_layout(self, layout: Layout) -> None:
        """Once its bytes are in place."""
        self._hold(self._spec.shard.piped if layout == "pp" else self._spec.shard)
        self.worker.take_layout(layout)

    def _hold(self, shard: Shard) -> None:
        self._first, self._last = shard.first_layer == 0, shard.end_layer in (None, len(self._spec.layers))
        self._shares_layers, self.is_piped = not shard.is_whole, not (self._first and self._last)

    def launch(self, plan: StepPlan) -> PendingStep:
        plan = self._own_part(plan)
        if not plan.slots:
            return self.worker.launch(plan)
        proposals, captured = ({}, []) if self._first else self._receive(plan)
        self._result = None
        step = self.worker.launch(plan, proposals)
        if self._shares_layers and (self._result is None or (step.failure and self.worker.backend.asynchronous)):
            # The others are inside a collective of a layer or the head, and would take our next step's for it.
            raise UnavailableError(
                f"It ran out of memory in a step of {sum(plan.counts)} tokens, which the other ranks cannot finish "
                "without it. Lower --chunked-prefill-size or --max-total-tokens."
            )
        if self.is_piped:
            self._pass_on(step, captured)
        return step

    def end_step(self, sampled: dict[int, list[int]]) -> None:
        step, captured = self._unended.popleft()
        if captured is None:
            tokens = _tokens(step.plan, step.proposals)
            captured = self.network.receive(tokens, self.worker.capture.whole_width, back=True)
        self.worker.end_step(step, sampled, captured)

    def run(self, batch: Batch) -> None:
        """A pass outside any step, which all ranks of the replica make together."""
        self._fed = None if self._first else self.network.receive(len(batch.tokens), self._spec.hidden_size)
        result = self.worker.run_model(batch)
        if not self._last:
            self.network.pass_on(result.float())

    def gather(self, value: T, kind: type[T]) -> list[T]:
        return self.network.gather_values(value, kind)

    def close(self) -> None:
        self.network.close()

    def empty_pass(self) -> None:
        self.worker.run_model(_NO_ROWS._replace(states=_NONE, kept=_NONE) if self._recurrent else _NO_ROWS)

    def _receive(self, plan: StepPlan) -> tuple[Proposals, list[Tensor]]:
        table = self.network.receive(len(plan.drafts), _deepest(plan), torch.int32)
        if plan.drafts:
            self.worker.backend.mark().wait()  # Unlike reading the table, it has a deadline.
        proposals = {
            draft.row: tokens
            for draft, padded in zip(plan.drafts, table.tolist(), strict=True)
            if (tokens := [token for token in padded if token >= 0])
        }
        self._fed = self.network.receive(_tokens(plan, proposals), self._spec.hidden_size)
        return proposals, [self.network.receive(len(self._fed), self.worker.capture.earlier_width)]

    def _pass_on(self, step: LaunchedStep, earlier: list[Tensor]) -> None:
        plan, tokens = step.plan, _tokens(step.plan, step.proposals)
        captured = torch.cat([*earlier, self.worker.capture.states(tokens)], dim=1)
        if self._first or self.worker.flipping:
            self._unended.append((step, captured if self._last else None))
        if self._last:
            self.network.pass_on(captured)
            return
        table = np.full((len(plan.drafts), _deepest(plan)), -1, np.int32)
        for padded, draft in zip(table, plan.drafts, strict=True):
            proposed = step.proposals.get(draft.row, [])
            padded[: len(proposed)] = proposed
        # After a failure, which this step's result reports, the next stage only needs something to take.
        hidden = torch.zeros(tokens, self._spec.hidden_size) if self._result is None else self._result.float()
        self.network.pass_on(torch.from_numpy(table), hidden, captured)

    def _around(self, run: RunPass) -> RunPass:
        return partial(self._pass, run)

    def _around_draft(self, run: RunPass) -> RunPass:
        self._run_draft = run
        return self._draft_pass

    def _pass(self, run: RunPass, batch: Batch) -> Tensor:
        """Attention groups tell a head's tokens as negative. While any has such, the others lend it their MLPs."""
        extent = Extent.of(batch) if batch.fed is None else Extent.of(batch)._replace(unusual=1)  # It has an image.
        while min(told := self.network.tell(extent)).tokens < 0:
            nothing = self.worker.backend.upload(np.zeros((0, self._spec.hidden_size), np.float32))
            self._draft_with(told, _NO_ROWS._replace(fed=nothing))
        batch = batch if self._first else batch._replace(fed=self._fed)
        self._result = self._together(self.worker.backend, run, told, batch)
        return self._result

    def _draft_pass(self, batch: Batch) -> Tensor:
        return self._draft_with(self.network.tell(Extent.of(batch)._replace(tokens=-len(batch.tokens))), batch)

    def _draft_with(self, told: list[Extent], batch: Batch) -> Tensor:
        drafts = [one._replace(tokens=-one.tokens) if one.tokens < 0 else Extent.of(_NO_ROWS) for one in told]
        return self._together(self.worker.backends[-1], self._run_draft, drafts, batch)

    def _together(self, backend: Backend[Any, Any], run: RunPass, told: list[Extent], batch: Batch) -> Tensor:
        """A graph's collectives match only those of the same graph, so all groups take the one that holds any."""
        common = Extent(*map(max, zip(*told, strict=True)))
        padded = backend.padded_tokens(common)
        with self.network.pass_of([padded or one.tokens for one in told]):
            return run(batch._replace(common=common))

    def _own_part(self, plan: StepPlan) -> StepPlan:
        if not self._recurrent and (plan.restores or plan.snapshots):
            plan = replace(plan, restores=[], snapshots=[])
        if self._last:
            return plan
        if self.worker.flipping:  # After the next flip it will sample, so it keeps the sequences whole.
            return replace(plan, samples=[False] * len(plan.slots))
        draws = self.worker.drafter is not None and self.worker.drafter.backend is not None
        new_sequences = [
            replace(new, sampling=new.sampling if draws else _no_draws(new.sampling), score_from=new.prompt_len)
            for new in plan.new_sequences
        ]
        return replace(plan, new_sequences=new_sequences, samples=[False] * len(plan.slots))


def _no_draws(sampling: Sampling) -> Sampling:
    return Sampling(experts_from=sampling.experts_from)


def _tokens(plan: StepPlan, proposals: Proposals) -> int:
    return sum(plan.counts) + sum(map(len, proposals.values()))


def _deepest(plan: StepPlan) -> int:
    return max((draft.depth for draft in plan.drafts), default=0)
