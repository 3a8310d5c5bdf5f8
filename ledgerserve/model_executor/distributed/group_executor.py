"""Makes a group of ranks look like one worker to its scheduler."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import msgspec

from ledgerserve.model_executor.distributed.group_worker import GroupWorker
from ledgerserve.model_executor.distributed.merge import merge_copies, merge_results
from ledgerserve.model_executor.distributed.messages import (
    CancelCopy,
    Collect,
    DoJob,
    EmptyPass,
    EndStep,
    FreeSlots,
    JobDone,
    Order,
    PassWanted,
    RunStep,
    StartCopy,
    Stepped,
)
from ledgerserve.protocol.copies import Copy, CopyDone
from ledgerserve.protocol.errors import UnavailableError
from ledgerserve.protocol.maintenance import Job, Outcome, joined
from ledgerserve.protocol.packing import pack
from ledgerserve.protocol.step import PendingStep, StepPlan, StepResult

A = TypeVar("A", Stepped, JobDone)


@dataclass(frozen=True)
class _GroupStep:
    collect: Callable[[], StepResult]

    def wait(self) -> StepResult:
        return self.collect()


class GroupExecutor:
    """The `Executor`, `Copier` and `Maintainer` of a whole group. Every rank gets the same orders in the same order.

    Steps are waited for once each, oldest first. `post` and `wake` reach the scheduler's mailbox from another thread.
    """

    def __init__(
        self, group_worker: GroupWorker, timeout_s: float, post: Callable[[CopyDone], None], wake: Callable[[], None]
    ) -> None:
        self._group_worker, self._mesh, self._topology = group_worker, group_worker.mesh, group_worker.topology
        self._timeout_s, self._post, self._wake = timeout_s, post, wake
        own = group_worker.rank_info
        self._others = [rank_info.rank for rank_info in self._topology.group(own.dp_rank)[1:]]
        self._neighbours = [
            rank_info.rank
            for rank_info in self._topology.rank_infos
            if rank_info.leads and rank_info.replica == own.replica and rank_info != own
        ]
        self._answers = {rank: queue.SimpleQueue[Stepped | JobDone]() for rank in self._others}
        self._passes = self._passes_wanted = 0
        self._copies: dict[int, tuple[Copy, list[CopyDone]]] = {}
        self._broken_copies: deque[int] = deque()  # Failed on one rank, and still running on others.
        threading.Thread(target=self._listen, name="group", daemon=True).start()

    def launch(self, plan: StepPlan) -> PendingStep:
        if plan.slots and self._neighbours:
            self._passes += 1
            self._mesh.send(self._neighbours, PassWanted(self._passes))
        elif plan.encodes:  # Other attention groups must not wait until the tower is done.
            self.tend(idle=True)
        self._order(RunStep(msgspec.structs.replace(plan, new_sequences=list(pack(plan.new_sequences)))))
        return _GroupStep(partial(self._collect, plan))

    def tend(self, *, idle: bool) -> None:
        """After each turn of the loop. Without a step of its own, it takes part in a pass of other attention groups."""
        while self._broken_copies:
            self.cancel(self._broken_copies.popleft())
        if idle and self._passes < self._passes_wanted:
            self._passes += 1
            self._order(EmptyPass())

    def free_slots(self, slots: list[int]) -> None:
        self._order(FreeSlots(slots))

    def start(self, copy: Copy) -> None:
        self._copies[copy.id] = copy, []
        self._order(StartCopy(copy))

    def cancel(self, id: int) -> None:
        self._order(CancelCopy(id))

    def maintain(self, job: Job) -> Outcome:
        return joined([done.outcome for done in self._all_answers(self._order(DoJob(job)), JobDone)])

    def _order(self, order: Order, ranks: list[int] | None = None) -> Stepped | JobDone | None:
        self._mesh.send(self._others if ranks is None else ranks, order)
        return self._group_worker.obey(order)

    def _collect(self, plan: StepPlan) -> StepResult:
        piped, flips = self._group_worker.shard.is_piped, self._topology.flips
        stage_size = 1 if piped and flips else self._topology.attention_tp_size
        answers = self._all_answers(self._order(Collect(), [] if piped else None), Stepped)
        result = merge_results(plan, [answer.result for answer in answers], stage_size)
        if piped and plan.slots:
            sampled = {row: result.drawn(row) for row, samples in enumerate(plan.samples) if samples}
            self._order(EndStep(sampled), None if flips else self._others[: stage_size - 1])
        return result

    def _all_answers(self, own: object, kind: type[A]) -> list[A]:
        assert isinstance(own, kind)
        answers = [own]
        for rank in self._others:
            try:
                answer = self._answers[rank].get(timeout=self._timeout_s)
            except queue.Empty:
                silent = f"{self._topology.describe(rank)} has been silent past --dist-timeout {self._timeout_s:g}."
                raise UnavailableError(silent) from None
            assert isinstance(answer, kind), f"rank {rank} is out of step"
            answers.append(answer)
        return answers

    def _listen(self) -> None:
        while True:
            message = self._mesh.receive()
            if isinstance(message, PassWanted):
                self._passes_wanted = max(self._passes_wanted, message.number)
                self._wake()
            elif isinstance(message, CopyDone):
                self._count_copy(message)
            else:
                assert isinstance(message, Stepped | JobDone)
                self._answers[message.rank].put(message)

    def _count_copy(self, done: CopyDone) -> None:
        parts = self._copies[done.id][1]
        parts.append(done)
        if len(parts) > len(self._others):
            self._post(merge_copies(*self._copies.pop(done.id)))
        elif done.error:
            self._broken_copies.append(done.id)
            self._wake()
