"""A rank that does as its group's executor says. The executor's own process has one too."""

from collections import deque
from typing import NoReturn

from ledgerserve.config.topology import RankInfo, Topology
from ledgerserve.model_executor.distributed.messages import (
    CancelCopy,
    Collect,
    DoJob,
    EmptyPass,
    EndStep,
    FreeSlots,
    JobDone,
    Message,
    RunStep,
    StartCopy,
    Stepped,
)
from ledgerserve.model_executor.distributed.shard import ShardRunner
from ledgerserve.protocol.copies import Copier, CopyDone
from ledgerserve.protocol.maintenance import Maintainer
from ledgerserve.protocol.packing import unpack
from ledgerserve.protocol.step import PendingStep
from ledgerserve.transport.mesh import Mesh


class GroupWorker:
    """`copier` and `maintainer` are this rank's own, and are set before the first order that needs them."""

    def __init__(self, topology: Topology, rank_info: RankInfo, shard: ShardRunner, mesh: Mesh[Message]) -> None:
        self.topology, self.rank_info, self.shard, self.mesh = topology, rank_info, shard, mesh
        self.copier: Copier | None = None
        self.maintainer: Maintainer | None = None
        self.in_flight: deque[PendingStep] = deque()
        self._executor_rank = [topology.group(rank_info.dp_rank)[0].rank]

    def follow(self) -> NoReturn:
        while True:
            order = self.mesh.receive()
            answer = self.obey(order)
            if isinstance(order, RunStep) and self.shard.is_piped:
                answer = self.obey(Collect())  # Asked for, it would queue behind the next step.
            if answer is not None:
                self.mesh.send(self._executor_rank, answer)

    def obey(self, order: Message) -> Stepped | JobDone | None:
        match order:
            case RunStep():
                unpack(order.plan.new_sequences)
                self.in_flight.append(self.shard.launch(order.plan))
            case Collect():
                return Stepped(self.rank_info.rank, self.in_flight.popleft().wait())
            case EmptyPass():
                self.shard.empty_pass()
            case EndStep():
                self.shard.end_step(order.sampled)
            case FreeSlots():
                self.shard.worker.free_slots(order.slots)
            case StartCopy() if self.copier:
                self.copier.start(order.copy)
            case CancelCopy() if self.copier:
                self.copier.cancel(order.id)
            case DoJob() if self.maintainer:
                return JobDone(self.rank_info.rank, self.maintainer.maintain(order.job))
            case _:
                raise AssertionError(f"rank {self.rank_info.rank} cannot obey a {type(order).__name__}")
        return None

    def end_copy(self, done: CopyDone) -> None:
        """For this rank's copier, on any thread."""
        self.mesh.send(self._executor_rank, done)
