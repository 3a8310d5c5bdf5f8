"""One rank's part in its group's steps."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.ops import Batch, RunPass
from ledgerserve.model_executor.distributed.context import ParallelContext
from ledgerserve.model_executor.distributed.network import Network
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.errors import UnavailableError
from ledgerserve.protocol.groups import WINDOW
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.protocol.step import PendingStep, StepPlan

T = TypeVar("T")

_NONE = np.zeros(0, np.int32)
_NO_ROWS = Batch(_NONE, _NONE, _NONE, _NONE, _NONE, np.zeros((WINDOW + 1, 1, 1), np.int32))


class ShardRunner:
    """Whatever happens on this rank alone, it makes the sends and collectives that the others count on, or raises."""

    _run: RunPass

    def __init__(
        self, spec: ModelSpec, network: Network, host_bytes: int, load: Callable[[ParallelContext], Worker]
    ) -> None:
        self._spec, self._network, self._shares_layers = spec, network, spec.shard.mlp.size > 1
        self._first, self._last = spec.own_layers.start == 0, spec.own_layers.stop == len(spec.layers)
        self._recurrent = spec.state is not None
        self._fed: Tensor | None = None
        self._result: Tensor | None = None
        self.worker = load(ParallelContext(host_bytes, network if self._shares_layers else None, self._around))

    def launch(self, plan: StepPlan) -> PendingStep:
        plan = self._own_part(plan)
        if not plan.slots:
            return self.worker.launch(plan)
        shape = sum(plan.counts), self._spec.hidden_size
        self._fed, self._result = None if self._first else self._network.receive(*shape), None
        step = self.worker.launch(plan)
        if self._result is None and self._shares_layers:
            # The others are inside a collective, and would take our next step's for it.
            raise UnavailableError(
                f"It ran out of memory in a step of {shape[0]} tokens, which the other ranks cannot finish without it. "
                "Lower --chunked-prefill-size or --max-total-tokens."
            )
        if not self._last:
            # After a failure, which this step's result reports, the next stage only needs something to take.
            self._network.pass_on(torch.zeros(shape) if self._result is None else self._result)
        return step

    def run(self, batch: Batch) -> None:
        """A pass outside any step, which all ranks of the replica make together."""
        self._fed = None if self._first else self._network.receive(len(batch.tokens), self._spec.hidden_size)
        result = self._pass(batch)
        if not self._last:
            self._network.pass_on(result)

    def gather(self, value: T, kind: type[T]) -> list[T]:
        return self._network.gather_values(value, kind)

    def close(self) -> None:
        self._network.close()

    def empty_pass(self) -> None:
        self._pass(_NO_ROWS._replace(states=_NONE, kept=_NONE) if self._recurrent else _NO_ROWS)

    def _around(self, run: RunPass) -> RunPass:
        self._run = run
        return self._pass

    def _pass(self, batch: Batch) -> Tensor:
        with self._network.pass_of(len(batch.tokens)):
            self._result = self._run(batch._replace(fed=self._fed))
        return self._result

    def _own_part(self, plan: StepPlan) -> StepPlan:
        if not self._recurrent and (plan.restores or plan.snapshots):
            plan = replace(plan, restores=[], snapshots=[])
        if self._last:
            return plan
        new_sequences = [replace(new, sampling=Sampling(), score_from=new.prompt_len) for new in plan.new_sequences]
        return replace(plan, new_sequences=new_sequences, samples=[False] * len(plan.slots))
