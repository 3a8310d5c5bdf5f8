"""Which DP rank has each open sequence, and where it goes on if that one dies. The simulator runs this too.

A sequence resumes as after a retraction, from its prompt and the output that has been heard. But any request on a
dead replica may have killed it, so these suspects resume one at a time on each other replica. A suspect's trial
lasts until it is past the step that killed, and a crash during a trial names the culprit.
"""

import itertools
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field

from msgspec.structs import replace

from ledgerserve.config.settings import Config
from ledgerserve.controller.dispatch import Dispatcher
from ledgerserve.protocol.errors import Failure, UnavailableError
from ledgerserve.protocol.messages import (
    Abort,
    Command,
    Event,
    Finished,
    Poll,
    PromptScores,
    Report,
    SequenceRequest,
    Started,
    Submit,
    Token,
)


@dataclass(slots=True, eq=False)
class _Request:
    """Sequences that came together. What kills in one is likely to be in all, so they are judged together."""

    sequences: dict["_Sequence", None] = field(default_factory=dict)
    singled_out: int = 0  # How often a replica died with this alone on it, or on trial.


@dataclass(slots=True, eq=False)
class _Sequence:
    id: int
    request: _Request
    submitted: SequenceRequest
    alias: int  # Its id on its scheduler. Each move takes a new one, so that late events of the old are not its own.
    rank: "_Rank | None" = None  # None while it is held here.
    output: list[int] = field(default_factory=list)
    scored: int = 0  # Prompt tokens.
    started: bool = False
    aborted: bool = False
    held_s: float = 0.0


@dataclass(slots=True, eq=False)
class _Rank:
    number: int
    report: Report
    open: dict[int, _Sequence] = field(default_factory=dict)  # By alias.
    # Of one request, with the output that each must reach.
    on_trial: dict[_Sequence, int] = field(default_factory=dict)


class Failover:
    """Whatever befalls the ranks, each sequence's events are those of an undisturbed run, or end with an error.

    After any call, `take_ended` may have sequences that ended here, on no scheduler.
    """

    def __init__(self, config: Config, reports: list[Report], send: Callable[[int, list[Command]], object]) -> None:
        """`reports` has the first of each DP rank, and `send` takes commands to one."""
        self._send, self._size, self._wait_s = send, len(reports), config.replica_wait_timeout
        self._ranks = {number: _Rank(number, report) for number, report in enumerate(reports)}  # The live.
        self._dispatch = Dispatcher(config, len(reports)) if len(reports) > 1 else None
        self._trial_tokens = config.decode_lead  # The step that killed was at most so far past what had been heard.
        self._ids = itertools.count()
        self._open: dict[int, _Sequence] = {}
        self._unplaced: dict[_Sequence, None] = {}  # New ones, which wait for a restart or for trials.
        self._suspects: dict[_Request, dict[_Sequence, None]] = {}  # What is held of each, in the order of trial.
        self._seeks_culprit = False  # Then no new request may come near a trial: its crash would convict the other.
        self._gone: dict[int, str] = {}  # What became of the ranks that will not come back.
        self._ended: list[Finished] = []
        self.moves = self.convicted = 0

    @property
    def held(self) -> list[SequenceRequest]:
        """The sequences that are on no scheduler."""
        return [sequence.submitted for sequence in itertools.chain(self._unplaced, *self._suspects.values())]

    def open_on(self, number: int) -> Set[int]:
        """By the ids that its scheduler knows."""
        return self._ranks[number].open.keys() if number in self._ranks else frozenset()

    def rank_of(self, id: int) -> int:
        """For one that is held, a guess. Its `Started` has the truth."""
        sequence = self._open[id]
        return sequence.rank.number if sequence.rank else self._pinned_to(sequence.submitted) or 0

    def take_ended(self) -> list[Finished]:
        ended, self._ended = self._ended, []
        return ended

    def check(self, sequences: Sequence[SequenceRequest]) -> None:
        """Refuses those that cannot wait for their lost ranks."""
        if self._dispatch is None or len(self._ranks) == self._size:
            return
        for sequence in sequences:
            if (pinned := self._dispatch.pinned_to(sequence)) in self._gone:
                raise UnavailableError(self._only_on(pinned))
            if self._dispatch.room_rank(sequence) is not None and pinned not in self._ranks:  # Decode would not wait.
                raise UnavailableError(f"DP rank {pinned} is restarting. Try again with another `bootstrap_room`.", 1)

    def submit(self, sequences: Sequence[SequenceRequest]) -> list[int]:
        request = _Request()
        for submitted, id in zip(sequences, self._ids, strict=False):
            self._open[id] = sequence = _Sequence(id, request, submitted, id)
            request.sequences[sequence] = None
        self._place(list(request.sequences))
        return [sequence.id for sequence in request.sequences]

    def abort(self, id: int) -> None:
        if sequence := self._open.get(id):
            sequence.aborted = True
            if sequence.rank:
                self._send(sequence.rank.number, [Abort(sequence.alias)])
            else:
                self._end(sequence)

    def expect_aborts(self) -> None:
        """The schedulers are about to be told to abort all that they have, and one may die before it does."""
        for sequence in list(self._open.values()):
            sequence.aborted = True
            if sequence.rank is None:
                self._end(sequence)

    def hear(self, report: Report) -> list[Event]:
        """Gives the events that are news, under the ids that `submit` gave."""
        rank = self._ranks[report.stats.dp_rank]
        rank.report = report
        if self._dispatch is None:
            for event in report.events:
                if isinstance(event, Finished):
                    self._forget(rank.open.pop(event.id))
            return report.events
        events = [event for event in report.events if event.id in rank.open]  # The others have left it.
        self._dispatch.hear(rank.number, events)
        news = []
        for event in events:
            sequence = rank.open[event.id]
            event.id = sequence.id
            if isinstance(event, Token):
                sequence.output.append(event.token)
            elif not self._record(rank, sequence, event):
                continue
            news.append(event)
        if rank.on_trial:
            rank.on_trial = {one: goal for one, goal in rank.on_trial.items() if len(one.output) < goal}
        # Only now is it known to have outlived the other. Replicas that die together must not convict anyone.
        if self._suspects and self._may_try(rank):
            self._begin_trial(rank)
        self._end_search()
        return news

    def forget_cache(self, number: int) -> None:
        if self._dispatch:
            self._dispatch.forget(number)

    def avoid(self, numbers: set[int]) -> None:
        """These get no new work while there is another rank."""
        if self._dispatch:
            self._dispatch.avoided = numbers

    def evacuate(self, number: int, *, started: bool) -> None:
        """Takes from a frozen rank what need not wait for it. Sequences that have `started` lose their KV by that."""
        rank, dispatch = self._ranks[number], self._dispatch
        if dispatch is None or dispatch.live <= dispatch.avoided:
            return
        leaving = [
            one
            for one in rank.open.values()
            if (started or not one.started)
            and not (one.aborted or one in rank.on_trial)  # That one may be the cause, and would freeze the next.
            and self._pinned_to(one.submitted) is None
        ]
        if leaving:
            self._send(number, [Abort(one.alias) for one in leaving])
            self._suspect(rank, leaving)

    def lose(self, number: int, reason: str, *, killed: bool) -> None:
        """A rank that was `killed` got a signal from outside, which says less about its requests than a crash does."""
        assert self._dispatch is not None
        rank = self._ranks.pop(number)
        self._dispatch.live.remove(number)
        self._dispatch.forget(number)
        self._judge(rank, reason, killed=killed)
        for one in list(rank.open.values()):
            if one.aborted or self._dispatch.room_rank(one.submitted) is not None:
                self._end(one, Failure(reason, 503))
        self._seeks_culprit |= bool(rank.open) and not killed
        self._suspect(rank, list(rank.open.values()))

    def join(self, report: Report) -> None:
        """A restarted rank."""
        assert self._dispatch is not None
        number = report.stats.dp_rank
        self._ranks[number] = rank = _Rank(number, report)
        self._dispatch.live.add(number)
        self._dispatch.avoided.discard(number)
        if self._suspects:
            self._begin_trial(rank)
        self._end_search()
        self._place_waiting()

    def give_up(self, number: int, reason: str) -> None:
        """A lost rank will not come back."""
        self._gone[number] = reason
        for one in [one for one in self._unplaced if self._pinned_to(one.submitted) == number]:
            self._end(one, Failure(self._only_on(number), 503))

    def tick(self, seconds: float) -> None:
        """A suspect's wait for its turn has no deadline of its own, since each trial has its scheduler's."""
        limit = f"--replica-wait-timeout ({self._wait_s:g} s)"
        for one in list(itertools.chain(self._unplaced, *(() if self._ranks else self._suspects.values()))):
            one.held_s += seconds
            if one.held_s >= self._wait_s:
                self._end(one, Failure(f"No replica has been able to take this request within {limit}.", 503))
        self._call_for_trials()
        self._end_search()

    def _pinned_to(self, submitted: SequenceRequest) -> int | None:
        return self._dispatch.pinned_to(submitted) if self._dispatch else None

    def _only_on(self, number: int) -> str:
        return f"This request can run only on DP rank {number}. {self._gone[number]}"

    def _place(self, sequences: list[_Sequence]) -> None:
        by_rank, cache_tokens = dict[int, list[Command]](), self._cache_tokens()
        for sequence in sequences:
            pinned = self._pinned_to(sequence.submitted)
            if self._ranks and (pinned is None or pinned in self._ranks) and not self._seeks_culprit:
                number = self._assign(sequence, sequence.submitted, cache_tokens)
                by_rank.setdefault(number, []).append(Submit(sequence.alias, sequence.submitted))
            else:
                self._unplaced[sequence] = None
        for number, commands in by_rank.items():
            self._send(number, commands)

    def _place_waiting(self) -> None:
        unplaced, self._unplaced = list(self._unplaced), {}
        self._place(unplaced)

    def _assign(self, sequence: _Sequence, sent: SequenceRequest, cache_tokens: list[int]) -> int:
        rank = self._ranks[self._dispatch.place(sequence.alias, sent, cache_tokens) if self._dispatch else 0]
        sequence.rank, sequence.held_s = rank, 0.0
        rank.open[sequence.alias] = sequence
        return rank.number

    def _cache_tokens(self) -> list[int]:
        tokens = [0] * self._size
        for number, rank in self._ranks.items() if self._dispatch else ():
            pools = rank.report.stats.pools
            tokens[number] = max(pools[tier].capacity for tier in ("kv", "host") if tier in pools)
        return tokens

    def _record(self, rank: _Rank, sequence: _Sequence, event: Event) -> bool:
        """Notes what it takes to resume after the event. False for one that has been told before."""
        if isinstance(event, PromptScores):
            sequence.scored += len(event.logprobs)
        elif isinstance(event, Finished):
            rank.on_trial.pop(sequence, None)
            self._forget(rank.open.pop(sequence.alias))
        elif isinstance(event, Started):
            is_first, sequence.started = not sequence.started, True
            return is_first
        return True

    def _suspect(self, rank: _Rank, sequences: list[_Sequence]) -> None:
        for one in sorted(sequences, key=lambda one: (not one.started, one.id)):
            self._detach(one)
            # A prefill server hands a prompt over only once. If it may have, the next rank computes the prompt itself.
            if one.started or "receive" in rank.report.copying:
                one.submitted = replace(one.submitted, kv_transfer=None)
            self._suspects.setdefault(one.request, {})[one] = None
        self._call_for_trials()

    def _may_try(self, rank: _Rank) -> bool:
        assert self._dispatch is not None
        return not rank.on_trial and rank.number not in self._dispatch.avoided

    def _call_for_trials(self) -> None:
        for rank in filter(self._may_try, self._ranks.values()) if self._suspects else ():
            self._send(rank.number, [Poll()])

    def _begin_trial(self, rank: _Rank) -> None:
        # With its sequences on trial in two places, one request could kill both.
        tried = {one.request for other in self._ranks.values() for one in other.on_trial}
        if (request := next((one for one in self._suspects if one not in tried), None)) is None:
            return
        commands, cache_tokens = list[Command](), self._cache_tokens()
        for one in self._suspects.pop(request):
            first, one.alias = one.submitted.score_from, next(self._ids)
            rank.on_trial[one] = len(one.output) + self._trial_tokens
            score_from = None if first is None else first + one.scored
            sent = replace(
                one.submitted, output=tuple(one.output), score_from=score_from, moved=True, dp_rank=rank.number
            )
            self._assign(one, sent, cache_tokens)
            commands.append(Submit(one.alias, sent))
        self.moves += len(commands)
        self._send(rank.number, commands)

    def _end_search(self) -> None:
        if self._seeks_culprit and not (self._suspects or any(rank.on_trial for rank in self._ranks.values())):
            self._seeks_culprit = False
            self._place_waiting()

    def _judge(self, rank: _Rank, reason: str, *, killed: bool) -> None:
        """A request on trial has been on a failed replica before, so one crash is its second."""
        candidates = {one.request for one in rank.on_trial or rank.open.values()}
        if len(candidates) != 1:
            return
        [request] = candidates
        request.singled_out += 1
        if request.singled_out >= 2 or (rank.on_trial and not killed):
            self.convicted += 1
            # Not a status that clients and routers retry.
            failure = Failure(f"Two replicas have failed on this request, so it is not tried again. {reason}", 400)
            for one in list(request.sequences):
                if one.rank and one.rank is not rank:
                    self._send(one.rank.number, [Abort(one.alias)])
                self._end(one, failure)

    def _detach(self, sequence: _Sequence) -> None:
        if rank := sequence.rank:
            assert self._dispatch is not None
            self._dispatch.hear(rank.number, [Finished(sequence.alias, "abort")])
            del rank.open[sequence.alias]
            rank.on_trial.pop(sequence, None)
            sequence.rank = None

    def _end(self, sequence: _Sequence, failure: Failure | None = None) -> None:
        self._detach(sequence)
        self._unplaced.pop(sequence, None)
        self._forget(sequence)
        if sequence in (held := self._suspects.get(sequence.request, {})):
            del held[sequence]
            if not held:
                del self._suspects[sequence.request]
        if sequence.aborted or failure is None:
            self._ended.append(Finished(sequence.id, "abort"))
        else:
            self._ended.append(Finished(sequence.id, "error", message=failure.message, status=failure.status))

    def _forget(self, sequence: _Sequence) -> None:
        del self._open[sequence.id], sequence.request.sequences[sequence]
