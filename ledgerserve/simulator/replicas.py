"""Real schedulers behind the real failover policy, while replicas die, freeze and restart.

`python -m ledgerserve.simulator.replicas SEED` repeats a failure.
"""

import dataclasses
import heapq
import itertools
import math
import random
import sys
from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from ledgerserve.controller.replicas.failover import Failover
from ledgerserve.protocol.messages import (
    Command,
    Event,
    Finished,
    Pooled,
    PromptScores,
    Report,
    SequenceRequest,
    Started,
    Submit,
    Token,
)
from ledgerserve.simulator.model import right_output, right_vectors
from ledgerserve.simulator.scenario import Scenario, make_scenario
from ledgerserve.simulator.testbed import Testbed
from ledgerserve.simulator.violation import require

TICK_S, WAIT_TIMEOUT_S, END_S = 2.0, 150.0, 1e5
POISON_SEED = 666  # Marks a sequence that crashes the replica which computes its fatal position.


def run_replicas(seed: int) -> Counter[str]:
    """Gives counts of what happened. A seed has either requests that kill, or faults from outside."""
    rng = random.Random(seed)
    while (scenario := make_scenario(rng)).config.disaggregation_mode == "prefill":
        pass  # Its requests cannot move.
    try:
        return _Cluster(scenario, rng).run()
    except BaseException as error:
        error.add_note(f"Seed {seed} failed. To repeat it: python -m ledgerserve.simulator.replicas {seed}")
        raise


class _Replica:
    """Its last report is still on its way, and a crash may take it along."""

    def __init__(self, scenario: Scenario, number: int, now_s: float, rng: random.Random) -> None:
        self.number, self.frozen, self.reports = number, False, deque[Report]()
        self.sequences: dict[int, SequenceRequest] = {}
        depth = max(min(scenario.depth, 2), scenario.config.topology.stages)
        pools, hear = scenario.pools, self.reports.append
        self.bed = Testbed(scenario.config, pools, self.sequences, (), hear, rng, depth=depth, dp_rank=number)
        self.bed.clock.advance_to(now_s)
        self.first_report = self.bed.scheduler.report()
        self.bed.mailbox.send(self.first_report)

    @property
    def next_s(self) -> float:
        due_s = self.bed.mailbox.next_s if self.bed.loop.idle and not self.reports else self.bed.clock.now_s
        return math.inf if self.frozen or due_s is None else max(due_s, self.bed.clock.now_s)

    def is_past(self, fatal: int) -> bool:
        runs = self.bed.scheduler.running | self.bed.scheduler.draining
        return any(run.request.sampling.seed == POISON_SEED and run.scheduled >= fatal for run in runs)


@dataclasses.dataclass
class _Client:
    """What a front end has heard of one sequence."""

    sequence: SequenceRequest
    faults_before: int
    events: list[Event] = dataclasses.field(default_factory=list)
    aborted: bool = False


class _Cluster:
    def __init__(self, scenario: Scenario, rng: random.Random) -> None:
        size = rng.choice([2, 2, 3, 4])
        config = dataclasses.replace(scenario.config, dp_size=size, replica_wait_timeout=WAIT_TIMEOUT_S)
        self._scenario, self._rng, self._size = dataclasses.replace(scenario, config=config), rng, size
        self._now_s, self._due, self._order = 0.0, list[tuple[float, int, Callable[[], None]]](), itertools.count()
        self._live = {number: _Replica(self._scenario, number, 0.0, rng) for number in range(size)}
        self._failover = Failover(config, [one.first_report for one in self._live.values()], self._send)
        self._open: dict[int, _Client] = {}
        self._fatal = self._victims = 0  # The poison's position, and the replicas that it has killed.
        self._retries = rng.choice([0, 1, 2])  # Of a client that sends it again.
        self._seen = Counter[str]()

    def run(self) -> Counter[str]:
        self._plan()
        while self._due or self._open or any(one.next_s < math.inf for one in self._live.values()):
            require(self._now_s < END_S, "a request never ended")
            if not self._due:
                self._after(TICK_S, partial(self._failover.tick, TICK_S))
            replica = min(self._live.values(), key=lambda one: one.next_s, default=None)
            if replica and replica.next_s < self._due[0][0]:
                self._now_s = max(self._now_s, replica.next_s)
                self._turn(replica)
            else:
                due_s, _, happen = heapq.heappop(self._due)
                self._now_s = max(self._now_s, due_s)
                happen()
            for event in self._failover.take_ended():
                self._hear(event)
        require(not self._failover.held, "a sequence that has ended is still held")
        for replica in self._live.values():
            replica.bed.check_all_returned()
        return self._seen + Counter(moves=self._failover.moves)

    def _plan(self) -> None:
        rng, scenario = self._rng, self._scenario
        capacity = scenario.pools.device.pages * scenario.config.page_size
        sequences = [one for one in scenario.sequences if len(one.tokens) + one.max_new_tokens <= capacity]
        span_s, poisoned = rng.choice([1, 20, 60]), bool(sequences) and rng.random() < 0.4
        if poisoned:
            first = sequences.pop()
            poison = replace(first, sampling=replace(first.sampling, seed=POISON_SEED), cache_salt="poison")
            self._fatal = len(poison.tokens) + rng.randrange(max(len(right_output(poison)), 1))
            self._after(rng.uniform(0, span_s), partial(self._submit, [poison]))
        while sequences:
            request = [sequences.pop() for _ in range(min(rng.choice([1, 1, 3]), len(sequences)))]
            if rng.random() < 0.15:
                request = [replace(one, dp_rank=rng.randrange(self._size)) for one in request]
            self._after(rng.uniform(0, span_s), partial(self._submit, request))
        for _ in range(0 if poisoned else rng.choice([1, 2, 6])):
            self._after(rng.uniform(0, span_s + 30), rng.choice([self._kill, self._kill, self._freeze]))
        for _ in range(rng.choice([0, 0, 3])):
            self._after(rng.uniform(0, span_s + 30), self._abort)

    def _after(self, delay_s: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._due, (self._now_s + delay_s, next(self._order), happen))

    def _send(self, number: int, commands: list[Command]) -> None:
        require(number in self._live, "a command went to a dead replica")
        replica = self._live[number]
        replica.sequences |= {one.id: one.sequence for one in commands if isinstance(one, Submit)}
        replica.bed.clock.advance_to(self._now_s)
        replica.bed.mailbox.injected += commands

    def _turn(self, replica: _Replica) -> None:
        if not replica.bed.loop.idle or replica.bed.mailbox.next_s is not None:
            replica.bed.loop.turn()
            replica.bed.check()
        crashes = replica.is_past(self._fatal)
        late = (crashes or not replica.bed.loop.idle) and self._rng.random() < 0.5
        while len(replica.reports) > late:
            for event in self._failover.hear(replica.reports.popleft()):
                self._hear(event)
        if crashes:
            self._victims += 1
            require(self._victims <= 2, "a request killed a third replica")
            self._lose(replica, killed=False)

    def _submit(self, sequences: list[SequenceRequest]) -> None:
        for id, sequence in zip(self._failover.submit(sequences), sequences, strict=True):
            self._open[id] = _Client(sequence, self._seen["faults"])

    def _abort(self) -> None:
        if innocents := [id for id, one in self._open.items() if one.sequence.sampling.seed != POISON_SEED]:
            self._open[id := self._rng.choice(innocents)].aborted = True
            self._failover.abort(id)

    def _kill(self) -> None:
        if self._live:
            self._lose(self._rng.choice(list(self._live.values())), killed=True)

    def _freeze(self) -> None:
        def avoid_frozen() -> None:
            self._failover.avoid({one.number for one in self._live.values() if one.frozen})

        def evacuate(*, started: bool) -> None:
            if self._live.get(replica.number) is replica and replica.frozen:
                avoid_frozen()
                self._failover.evacuate(replica.number, started=started)

        def end(*, thaws: bool) -> None:
            if self._live.get(replica.number) is replica and replica.frozen:
                replica.frozen, self._seen["thaws"] = False, self._seen["thaws"] + thaws
                if not thaws:
                    self._lose(replica, killed=False)
            avoid_frozen()

        if self._live:
            (replica := self._rng.choice(list(self._live.values()))).frozen = True
            self._seen["faults"] += 1
            self._after(1, partial(evacuate, started=False))
            self._after(5, partial(evacuate, started=True))
            self._after(self._rng.choice([3, 8, 30]), partial(end, thaws=self._rng.random() < 0.6))

    def _lose(self, replica: _Replica, *, killed: bool) -> None:
        def restart() -> None:
            self._live[replica.number] = new = _Replica(self._scenario, replica.number, self._now_s, self._rng)
            self._failover.join(new.first_report)

        def wait(ticks: int) -> None:
            self._failover.tick(TICK_S)
            self._after(TICK_S, partial(wait, ticks - 1) if ticks else restart)

        del self._live[replica.number]
        self._seen["no replica left"] += not self._live and bool(self._open)
        self._seen["faults"] += not replica.frozen
        self._failover.lose(replica.number, "It died.", killed=killed)
        self._after(0, partial(wait, self._rng.choice([0, 5, 20, 20, 100])))

    def _hear(self, event: Event) -> None:
        require(event.id in self._open, f"sequence {event.id} was heard from after its end")
        if not isinstance(event, Finished):
            self._open[event.id].events.append(event)
            return
        client = self._open.pop(event.id)
        sequence, events, right = client.sequence, client.events, right_output(client.sequence)
        output = [one.token for one in events if isinstance(one, Token)]
        require(output == right[: len(output)], f"sequence {event.id} got other tokens than it would undisturbed")
        require(sum(isinstance(one, Started) for one in events) <= 1, f"sequence {event.id} started twice")
        if event.reason == "abort":
            require(client.aborted, f"sequence {event.id} was aborted unasked")
        elif event.reason == "error":
            self._check_failure(client, event)
        else:
            scores = [score.logprob for one in events if isinstance(one, PromptScores) for score in one.logprobs]
            owed = [-position for position in range(sequence.score_from or len(sequence.tokens), len(sequence.tokens))]
            vectors = [one.values for one in events if isinstance(one, Pooled)]
            require(scores == owed, f"sequence {event.id} did not get each prompt logprob once")
            require((output, vectors) == (right, right_vectors(sequence)), f"sequence {event.id} ended wrongly")

    def _check_failure(self, client: _Client, event: Finished) -> None:
        if "--replica-wait-timeout" in event.message:
            self._seen["waited too long"] += 1
            self._victims *= client.sequence.sampling.seed != POISON_SEED
        elif client.sequence.sampling.seed == POISON_SEED:
            require(self._victims == 2, "a request was failed for one death")
            self._seen["convictions"] += 1
            self._victims, self._retries = 0, self._retries - 1
            if self._retries >= 0:
                self._after(self._rng.choice([0, 3]), partial(self._submit, [client.sequence]))
        else:
            # Faults from outside that strike one request twice cannot be told from its own doing.
            struck_twice = not self._fatal and self._seen["faults"] - client.faults_before >= 2
            require(struck_twice, f"innocent sequence {event.id} failed: {event.message}")
            self._seen["struck twice"] += 1


if __name__ == "__main__":
    print(dict(run_replicas(int(sys.argv[1]))))
