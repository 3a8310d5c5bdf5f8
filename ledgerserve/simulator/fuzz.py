"""Runs one seed with every check on. `python -m ledgerserve.simulator.fuzz SEED` repeats a failure."""

import random
import sys
from array import array
from collections import Counter
from functools import partial

from ledgerserve.protocol.messages import (
    Abort,
    Command,
    Finished,
    ForceLayout,
    Maintain,
    Pause,
    Pooled,
    PromptScores,
    Question,
    Report,
    Resize,
    Routed,
    Started,
    Token,
)
from ledgerserve.protocol.phase import other_than
from ledgerserve.scheduler.adder import promise_prompt
from ledgerserve.scheduler.request import Request
from ledgerserve.scheduler.scheduler import SEND_CANCELLED, Scheduler
from ledgerserve.simulator.model import extend_kv, right_output, right_vectors
from ledgerserve.simulator.scenario import Scenario, make_scenario, other_sizes
from ledgerserve.simulator.testbed import Testbed
from ledgerserve.simulator.violation import require
from ledgerserve.simulator.world import turns

MAX_TURNS = 20_000  # Several times what the largest scenario needs.


def run_seed(seed: int) -> Counter[str]:
    """Gives counts of what happened, so that a caller can tell whether its seeds reach the hard cases."""
    rng = random.Random(seed)
    scenario = make_scenario(rng)
    try:
        return _run(scenario, rng)
    except BaseException as error:
        error.add_note(f"Seed {seed} failed. To repeat it: python -m ledgerserve.simulator.fuzz {seed}")
        raise


def _run(scenario: Scenario, rng: random.Random) -> Counter[str]:
    config, pools, clients = scenario.config, scenario.pools, _Clients(scenario)
    sequences = dict(enumerate(scenario.sequences))
    bench = Testbed(config, pools, sequences, scenario.script, clients.hear, rng, depth=scenario.depth)
    scheduler, clock, mailbox = bench.scheduler, bench.clock, bench.mailbox
    if config.admission == "ledger":
        scheduler.promise = partial(promise_prompt, headroom_tokens=scenario.headroom_tokens)
    bench.copier.loss_rate, bench.executor.refusal_rate = 0.3, scenario.refusal_rate
    fairness = _Fairness(scheduler, scenario, clients.seen)
    for turn in turns(bench.loop, scheduler, mailbox):
        bench.check()
        fairness.check(mailbox.delivered, clock.now_s)
        require(turn < MAX_TURNS, "the loop turns, but requests do not end")
        failure_rate = scenario.failure_rate if (stormy := clock.now_s < scenario.calm_from_s) else 0
        bench.executor.failure_rate, bench.copier.failure_rate = failure_rate, 4 * failure_rate
        bench.copier.hang_rate = 4 * failure_rate
        for unblocker in bench.unblockers.values():
            unblocker.failure_rate = 4 * failure_rate
            clients.never_unblocked |= unblocker.silent
        if stormy and rng.random() < min(scenario.abort_rate * (10 if scheduler.draining else 1), 0.5):
            mailbox.injected.append(clients.abort_one(scheduler, rng))
        if stormy and scheduler.transfers.unstarted and rng.random() < 0.1:  # A moment that the script seldom hits.
            mailbox.injected.append(clients.resize(turn, rng))
        if stormy and scenario.flip_rate and scheduler.requests and rng.random() < scenario.flip_rate:
            mailbox.injected += clients.flip(scheduler, turn)
    if phase := scheduler.phase:
        clients.seen.update(
            {"flips" if scenario.flip_rate else "flips by the policy": phase.flips, "refused flips": phase.refusals}
        )
    clients.check_all_ended(bench.copier.sent)
    bench.check_all_returned()
    return clients.seen + Counter(steps=scheduler.report().steps)


class _Clients:
    """Checks what a front end would hear against what the model says alone."""

    def __init__(self, scenario: Scenario) -> None:
        self.seen: Counter[str] = Counter()
        self.never_unblocked: set[int] = set()
        self._scenario = scenario
        commands = [command for _, command in scenario.script]
        self._outputs: dict[int, list[int]] = {id: [] for id in range(len(scenario.sequences))}  # Of the open ones.
        self._scores: dict[int, list[float]] = {}  # Of the started ones.
        self._vectors: dict[int, list[bytes]] = {id: [] for id in self._outputs}
        self._experts: dict[int, dict[int, int]] = {id: {} for id in self._outputs}  # By position.
        self._tickets = {command.ticket for command in commands if isinstance(command, Question)}
        aborts_all = any(isinstance(command, Pause) and command.mode == "abort" for command in commands)
        self._abortable = set(self._outputs if aborts_all else ())
        self._loads_weights = any(isinstance(command, Maintain) and command.discard for command in commands)
        self._completed: list[int] = []
        self._flipped_at = -1
        self._page_size = scenario.config.page_size
        self._capacity = self._earlier_capacity = scenario.pools.device.pages * self._page_size

    def abort_one(self, scheduler: Scheduler, rng: random.Random) -> Abort:
        """Picks a state first, so that the brief ones are hit as often as the long ones."""
        by_state = {"ended": [id for id in range(len(self._scenario.sequences)) if id not in self._outputs] or [-1]}
        for id, request in scheduler.requests.items():
            by_state.setdefault(_state(request), []).append(id)
        state = rng.choice(list(by_state))
        self.seen[f"abort when {state}"] += 1
        self._abortable.add(id := rng.choice(by_state[state]))
        return Abort(id)

    def resize(self, turn: int, rng: random.Random) -> Resize:
        self._tickets.add(ticket := ~turn)
        return Resize(ticket, other_sizes(rng, self._scenario.pools.device))

    def flip(self, scheduler: Scheduler, turn: int) -> list[Command]:
        """At most one between two steps, or no request would end."""
        assert scheduler.phase is not None
        if (steps := scheduler.steps + len(scheduler.in_flight)) == self._flipped_at:
            return []
        self._flipped_at = steps
        self._tickets.add(ticket := ~(MAX_TURNS + turn))
        return [ForceLayout(ticket, other_than(scheduler.phase.layout))]

    def hear(self, report: Report) -> None:
        self._earlier_capacity, self._capacity = self._capacity, report.sizes.pages * self._page_size
        self.seen["moved memory"] += report.stats.pools["kv"].capacity != self._capacity
        self.seen["waits for an adapter slot"] += bool(report.stats.wait and report.stats.wait.reason == "adapter")
        self.seen["shrinks"] += self._capacity < self._earlier_capacity and report.stats.running > 0
        self.seen["shrinks under a copy"] += self._capacity < self._earlier_capacity and bool(report.copying)
        self.seen.update(f"{done.kind} {'failed' if done.error else 'done'}" for done in report.copied)
        for answer in report.answers:
            require(answer.ticket in self._tickets, "a command was answered twice")
            self._tickets.remove(answer.ticket)
        for event in report.events:
            require(event.id in self._outputs, f"sequence {event.id} was heard from after its end")
            match event:
                case Started():
                    require(event.id not in self._scores, f"sequence {event.id} started twice")
                    self._scores[event.id] = []
                    self.seen["cache hits"] += event.cached_tokens > 0
                    self.seen["state hits"] += event.cached_tokens > 0 and self._scenario.pools.device.states > 0
                    if (window := self._scenario.pools.window) and event.cached_tokens > window.longest:
                        self.seen["hits past a window"] += 1
                        self.seen["tier hits past a window"] += event.from_host + event.from_storage > 0
                    if self._scenario.sequences[event.id].adapter:
                        self.seen["adapter hits"] += event.cached_tokens > 0
                        self.seen["adapter hits in a tier"] += event.from_host + event.from_storage > 0
                    self.seen["host hits"] += event.from_host > 0
                    self.seen["storage hits"] += event.from_storage > 0
                case PromptScores():
                    self._scores[event.id] += [logprobs.logprob for logprobs in event.logprobs]
                case Routed():
                    self._experts[event.id] |= enumerate(array("q", event.choices.ids), event.choices.first)
                case Token():
                    self._outputs[event.id].append(event.token)
                case Pooled():
                    self._vectors[event.id].append(event.values)
                case Finished():
                    self._check_end(event)

    def check_all_ended(self, sent: dict[int, int]) -> None:
        require(not self._outputs and not self._tickets, "a request never ended, or a command got no answer")
        for id in self._completed:
            kv_transfer = self._scenario.sequences[id].kv_transfer
            require(
                not (kv_transfer and kv_transfer.asked) or sent.get(id) == kv_transfer.end_page,
                "a KV transfer was left undone",
            )

    def _check_end(self, event: Finished) -> None:
        sequence, output = self._scenario.sequences[event.id], self._outputs.pop(event.id)
        right = right_output(sequence)
        self.seen[f"ended by {event.reason}"] += 1
        self.seen["accepted proposals"] += event.acceptance.accepted
        self.seen["rejected proposals"] += event.acceptance.proposed - event.acceptance.accepted
        require(output == right[: len(output)], f"sequence {event.id} got other tokens than it would alone")
        if output and (first := sequence.sampling.experts_from) is not None:
            routed = extend_kv([], [*sequence.tokens, *output[:-1]], sequence.inputs)
            heard = [self._experts[event.id].get(position) for position in range(first, len(routed))]
            require(heard == routed[first:], f"sequence {event.id} was told other experts than its tokens had")
        if event.reason == "abort":
            require(event.id in self._abortable, f"sequence {event.id} was aborted unasked")
        elif event.reason == "error":
            too_large = len(sequence.tokens) + sequence.max_new_tokens > self._earlier_capacity
            late = event.id in self.never_unblocked and " within " in event.message
            self.seen["blocked past the deadline"] += late
            expected = event.message == "injected" or (event.message == SEND_CANCELLED and self._loads_weights)
            require(too_large or late or expected, f"sequence {event.id} failed: {event.message}")
        else:
            self._completed.append(event.id)
            stopped = bool(right) and right[-1] in sequence.sampling.stop_token_ids
            require(output == right and stopped == (event.reason == "stop"), f"sequence {event.id} ended wrongly")
            owed = [-position for position in range(sequence.score_from or len(sequence.tokens), len(sequence.tokens))]
            require(self._scores[event.id] == owed, f"sequence {event.id} did not get each prompt logprob once")
            require(self._vectors[event.id] == right_vectors(sequence), f"sequence {event.id} was pooled wrongly")
            self.seen["pooled whole" if sequence.is_whole else "pooled in chunks"] += sequence.pool is not None


class _Fairness:
    """Compares each turn's end with the one before, for the rules that make every request end."""

    def __init__(self, scheduler: Scheduler, scenario: Scenario, seen: Counter[str]) -> None:
        self._scheduler, self._config, self._seen = scheduler, scenario.config, seen
        self._running: dict[Request, int] = {}  # With their retractions so far.
        self._overdue: set[Request] = set()
        self._was_settling = False

    def check(self, commands: list[Command], now_s: float) -> None:
        scheduler = self._scheduler
        running = {run.request: run.request.retractions for run in scheduler.running}
        retracted = [request for request, before in self._running.items() if request.retractions > before]
        ordered = self._was_settling or any(isinstance(command, Pause | Maintain) for command in commands)
        self._was_settling = scheduler.settling
        if retracted and not ordered:
            self._seen["retractions"] += len(retracted)
            require(self._config.admission != "strict", "strict admission retracted a request")
            oldest = min(self._running | running, key=lambda request: request.age_rank)
            require(oldest not in retracted, "the oldest running request was retracted")
            receiving = {f.run.request for f in scheduler.transfers.in_flight.values() if f.copy.kind == "receive"}
            require(receiving.isdisjoint(retracted), "a retraction broke off a KV transfer")
        waiting = set(scheduler.waiting)
        for request in running.keys() - self._running.keys():
            overtaken = any(other.age_rank < request.age_rank for other in self._overdue & waiting)
            require(not overtaken, "a request that had waited too long was overtaken")
        self._running = running
        self._overdue = {r for r in waiting if now_s - r.arrived_s >= self._config.schedule_aging_timeout}


def _state(request: Request) -> str:
    if request.blocked_on:
        return f"blocked on {' and '.join(sorted(request.blocked_on))}"
    if (run := request.run) is None:
        return "retracted" if request.retractions else "queued"
    if run.stopped:
        return "draining"
    if run.copies:
        return "under a copy"
    if run.computed >= run.prefill_end:
        return "decoding"
    return "between chunks" if run.unscheduled_prompt else "in its last chunk"


if __name__ == "__main__":
    print(dict(run_seed(int(sys.argv[1]))))
