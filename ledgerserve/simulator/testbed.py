"""The real scheduler and loop, wired to all the fakes that check them."""

import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

from ledgerserve.config.settings import Config
from ledgerserve.protocol.groups import STATE, WINDOW, Exchange, PoolSizes, Window
from ledgerserve.protocol.maintenance import Job, JobBesideCopies, Outcome, Reshape
from ledgerserve.protocol.messages import BlockReason, Report, Resize, SequenceRequest
from ledgerserve.protocol.phase import PhaseStats
from ledgerserve.protocol.step import TowerShape
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.pacing import StepCost
from ledgerserve.scheduler.phase.costs import FlipCost
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.scheduler.split import Split
from ledgerserve.simulator.audit import Auditor
from ledgerserve.simulator.cards import Layouts
from ledgerserve.simulator.copier import CheckingCopier
from ledgerserve.simulator.executor import Clock, Link, Pipeline
from ledgerserve.simulator.groups.base import FakeGroup
from ledgerserve.simulator.groups.state import FakeStates
from ledgerserve.simulator.groups.window import FakeWindow
from ledgerserve.simulator.model import Memory
from ledgerserve.simulator.subscriber import Subscriber
from ledgerserve.simulator.tower import FakeTower
from ledgerserve.simulator.unblocker import CheckingUnblocker
from ledgerserve.simulator.violation import require
from ledgerserve.simulator.worker import CheckingExecutor
from ledgerserve.simulator.world import Script, ScriptedMailbox

COST = StepCost(per_step=1.0, per_token=0.05, per_context_token=0.001, per_pair=0.0001)
CONTEXT_LENGTH = 2**20


class Pools(NamedTuple):
    device: PoolSizes
    host: PoolSizes | None = None
    window: Window | None = None
    exchange: Exchange | None = None
    tower: TowerShape | None = None

    def memory(self, config: Config, sizes: PoolSizes) -> Memory:
        groups: dict[int, FakeGroup] = {}
        if self.window:
            groups[WINDOW] = FakeWindow(config, self.window, config.chunk_tokens(CONTEXT_LENGTH))
        if self.device.states:
            groups[STATE] = FakeStates(config.page_size)
        return Memory(config.page_size, sizes, groups)


def _layouts(cost: StepCost, stages: int) -> Layouts:
    """A pipeline takes prompts faster, and a flip takes about a step."""
    piped = StepCost(2 * cost.per_step, cost.per_token / 4, cost.per_context_token, cost.per_pair)
    pipeline = Pipeline(piped, (1 / stages,) * stages, Link(1000, 0.01), 1)
    return Layouts(cost, pipeline, FlipCost(100, PoolSizes(1, 1, 1), cost.per_step / 500))


class Testbed:
    def __init__(
        self,
        config: Config,
        pools: Pools,
        sequences: Mapping[int, SequenceRequest],
        script: Script,
        hear: Callable[[Report], None],
        rng: random.Random,
        *,
        depth: int = 1,
        cost: StepCost = COST,
        dp_rank: int = 0,
        layouts: Layouts | None = None,
    ) -> None:
        """`sequences` are by id."""
        self.clock, self._hear = Clock(), hear
        self._excused: set[int] = set()
        self._phase: PhaseStats | None = None
        self._resizes: set[int] = set()  # The tickets of those that are unanswered,
        self._answered: set[int] = set()  # and the answers of this turn.
        self.scheduler = scheduler = Scheduler(
            config,
            pools.device,
            CONTEXT_LENGTH,
            cost,
            host=pools.host,
            window=pools.window,
            tower=pools.tower,
            dp_rank=dp_rank,
            stages=config.topology.stages,
        )
        device, host = pools.memory(config, pools.device), pools.memory(config, pools.host or PoolSizes(0))
        tower, topology = FakeTower(pools.tower) if pools.tower else None, config.topology
        layouts = layouts or _layouts(cost, topology.pipeline_length)
        self.executor = executor = CheckingExecutor(
            self.clock,
            cost,
            device,
            rng,
            pipeline=layouts.pp if topology.pipeline_length > 1 else None,
            flip=layouts.flip if topology.flips else None,
            tower=tower,
        )
        self.copier = CheckingCopier(self.clock, device, host, sequences, rng)
        self.unblockers = {
            reason: CheckingUnblocker(reason, self.clock, sequences, rng) for reason in get_args(BlockReason)
        }
        self.mailbox = ScriptedMailbox(script, self.clock, self._pass_on, self.copier, *self.unblockers.values())
        fakes: dict[str, Any] = {"copier": self.copier, "maintainer": self, "unblockers": self.unblockers}
        fakes["split"], self._exchange = Split.of(config, scheduler, pools.exchange), pools.exchange
        if topology.flips:
            fakes["phase"] = layouts.phase(config, scheduler, self)
        self.loop = StepLoop(scheduler, executor, self.mailbox, lambda: self.clock.now_s, depth, **fakes)
        self._auditor = Auditor(scheduler, config.max_running_requests, device.groups)
        events = config.kv_events
        self._subscriber = Subscriber(scheduler, namespaced=events.format == "dynamo") if events else None

    def maintain(self, job: Job) -> Outcome:
        require(isinstance(job, JobBesideCopies) or not self.copier.in_flight, "the pools were emptied under a copy")
        if isinstance(job, Reshape):
            self.copier.follow(job.moves)
        return self.executor.maintain(job)

    def check(self) -> None:
        """After each turn."""
        self._auditor.check(self.executor.in_use(), self.copier.in_flight.values())
        given, sizes = self.scheduler.sizes, self.scheduler.ledger.sizes
        for unit_bytes in self._exchange.unit_bytes if self._exchange else ():
            require(sizes.times(unit_bytes) <= given.times(unit_bytes), "the pools take more than they were given")
        queued = [*self.scheduler.waiting, *(run.request for run in self.scheduler.running)]
        for unblocker in self.unblockers.values():
            require(unblocker.open == self.scheduler.requests.keys(), "an unblocker has missed a sequence or its end")
            require(unblocker.unanswered.isdisjoint(one.id for one in queued), "a blocked request was let in")
        if self._subscriber:
            self._subscriber.check()
        self._resizes.update(command.ticket for command in self.mailbox.delivered if isinstance(command, Resize))
        self._resizes, self._answered = self._resizes - self._answered, set()
        if self.loop.idle:
            self._check_waits()

    def check_all_returned(self) -> None:
        require(not self.executor.slots, "a worker still has a sequence at the end")
        for digest in list(self.scheduler.ledger.adapters.pinned):
            self.scheduler.ledger.adapters.forget(digest)
        self.scheduler.flush()
        for name, pool in self.scheduler.stats().pools.items():
            require(pool.free == pool.capacity and not pool.committed, f"not all of the {name} pool came back")
        self._auditor.check()

    def _check_waits(self) -> None:
        """The loop is about to sleep, so its last report is all that the watchdog knows."""
        flights = self.scheduler.transfers.in_flight.values()
        waits = {flight.copy.sequence for flight in flights} | {request.id for request in self.scheduler.blocked}
        overdue = {flight.copy.sequence for flight in flights if flight.deadline_s < self.clock.now_s}
        require(self._excused == waits - overdue, "the excuses are not those of the waits that are in time")
        require(not self._resizes, "a resize waits for a copy")
        require(self._phase in (None, self.scheduler.phase), "the last report has an old layout")

    def _pass_on(self, report: Report) -> None:
        self._excused, self._phase = set(report.excused), report.phase
        self._answered.update(answer.ticket for answer in report.answers)
        if self._subscriber:
            self._subscriber.hear(report.kv_events)
        self._hear(report)
