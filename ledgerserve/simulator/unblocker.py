"""A grammar compiler and a decode server that answer late, with an error, or never."""

import heapq
import random
from collections.abc import Mapping

from ledgerserve.protocol.messages import Abort, BlockReason, Command, Finished, SequenceRequest, Submit, Unblock
from ledgerserve.simulator.executor import Clock
from ledgerserve.simulator.violation import require


class CheckingUnblocker:
    """`sequences` are by id, with their KV transfers as decode asks for them."""

    def __init__(
        self, reason: BlockReason, clock: Clock, sequences: Mapping[int, SequenceRequest], rng: random.Random
    ) -> None:
        self.failure_rate = 0.0
        self.open: set[int] = set()
        self.silent: set[int] = set()  # These get no answer, and must meet their deadline.
        self.unanswered: set[int] = set()
        self._reason, self._clock, self._sequences, self._rng = reason, clock, sequences, rng
        self._due: list[tuple[float, int, Command]] = []

    @property
    def next_due_s(self) -> float | None:
        return self._due[0][0] if self._due else None

    def begin(self, submit: Submit) -> bool:
        id, rng = submit.id, self._rng
        self.open.add(id)
        sequence = self._sequences[id]
        transfer = sequence.kv_transfer if self._reason == "peer" else None
        if not (sequence.sampling.grammar if self._reason == "grammar" else transfer and transfer.asked):
            return False
        self.unanswered.add(id)
        if rng.random() < self.failure_rate:
            self.silent.add(id)
            return True
        answer = Abort(id, "injected") if rng.random() < self.failure_rate else Unblock(id, self._reason, transfer)
        heapq.heappush(self._due, (self._clock.now_s + rng.choice([0.0, 2.0, 20.0]) * rng.random(), id, answer))
        return True

    def end(self, event: Finished) -> None:
        require(event.id in self.open, f"the end of sequence {event.id} was told twice")
        self.open.remove(event.id)

    def take_due(self) -> list[Command]:
        """Also for sequences that have ended meanwhile."""
        answers = []
        while self._due and self._due[0][0] <= self._clock.now_s:
            _, id, answer = heapq.heappop(self._due)
            self.unanswered.remove(id)
            answers.append(answer)
        return answers
