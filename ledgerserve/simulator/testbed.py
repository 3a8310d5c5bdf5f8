"""The real scheduler and loop, wired to all the fakes that check them."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

from ledgerserve.config.settings import Config
from ledgerserve.protocol.messages import BlockReason, Report, SequenceRequest
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.pacing import StepCost
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.audit import Auditor
from ledgerserve.simulator.copier import CheckingCopier
from ledgerserve.simulator.executor import Clock
from ledgerserve.simulator.model import Memory
from ledgerserve.simulator.subscriber import Subscriber
from ledgerserve.simulator.unblocker import CheckingUnblocker
from ledgerserve.simulator.violation import require
from ledgerserve.simulator.worker import CheckingExecutor
from ledgerserve.simulator.world import Script, ScriptedMailbox

COST = StepCost(per_step=1.0, per_token=0.05, per_context_token=0.001, per_pair=0.0001)
CONTEXT_LENGTH = 2**20


class Pools(NamedTuple):
    pages: int
    states: int = 0
    host_pages: int = 0
    host_states: int = 0


class Testbed:
    def __init__(
        self,
        config: Config,
        pools: Pools,
        sequences: Sequence[SequenceRequest],
        script: Script,
        hear: Callable[[Report], None],
        rng: random.Random,
        *,
        depth: int = 1,
        cost: StepCost = COST,
    ) -> None:
        """`sequences` are by id."""
        self.clock, self._hear = Clock(), hear
        self.scheduler = scheduler = Scheduler(
            config,
            pools.pages,
            CONTEXT_LENGTH,
            cost,
            state_slots=pools.states,
            host_pages=pools.host_pages,
            host_states=pools.host_states,
        )
        device, host = Memory(config.page_size, *pools[:2]), Memory(config.page_size, *pools[2:])
        self.executor = executor = CheckingExecutor(self.clock, cost, device, rng, stages=config.pp_size)
        self.copier = CheckingCopier(self.clock, device, host, sequences, rng)
        self.unblockers = {
            reason: CheckingUnblocker(reason, self.clock, sequences, rng) for reason in get_args(BlockReason)
        }
        self.mailbox = ScriptedMailbox(script, self.clock, self._pass_on, self.copier, *self.unblockers.values())
        fakes: dict[str, Any] = {"copier": self.copier, "maintainer": executor, "unblockers": self.unblockers}
        self.loop = StepLoop(scheduler, executor, self.mailbox, lambda: self.clock.now_s, depth, **fakes)
        self._auditor = Auditor(scheduler, config.max_running_requests)
        events = config.kv_events
        self._subscriber = Subscriber(scheduler, namespaced=events.format == "dynamo") if events else None

    def check(self) -> None:
        """After each turn."""
        self._auditor.check(self.executor.in_use(), self.copier.in_flight.values())
        queued = [*self.scheduler.waiting, *(run.request for run in self.scheduler.running)]
        for unblocker in self.unblockers.values():
            require(unblocker.open == self.scheduler.requests.keys(), "an unblocker has missed a sequence or its end")
            require(unblocker.unanswered.isdisjoint(one.id for one in queued), "a blocked request was let in")
        if self._subscriber:
            self._subscriber.check()

    def check_all_returned(self) -> None:
        require(not self.executor.slots, "a worker still has a sequence at the end")
        self.scheduler.flush()
        for name, pool in self.scheduler.stats().pools.items():
            require(pool.free == pool.capacity and not pool.committed, f"not all of the {name} pool came back")
        self._auditor.check()

    def _pass_on(self, report: Report) -> None:
        if self._subscriber:
            self._subscriber.hear(report.kv_events)
        self._hear(report)
