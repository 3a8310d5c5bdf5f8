"""The layout that the ranks have, and the way to the other.

    serving --the policy, a command or a job wants the other--> flipping --no step is in flight, the flip--> serving

Both layouts run any batch, so a refusal only leads back to serving. The watchdog and --dist-timeout bound a flip.
"""

from itertools import islice

from msgspec.structs import replace

from ledgerserve.protocol.maintenance import Flip, Maintainer
from ledgerserve.protocol.phase import Layout, PhaseStats, other_than
from ledgerserve.protocol.step import StepResult
from ledgerserve.scheduler.batch import Step
from ledgerserve.scheduler.phase.costs import FlipCost, Work
from ledgerserve.scheduler.phase.policy import FlipPolicy
from ledgerserve.scheduler.request import Request
from ledgerserve.scheduler.scheduler import Scheduler

HOLD_S = 10.0  # The policy leaves a layout alone for so long after it was asked for, or a flip was refused.
_MOST_QUEUED = 32
_FIRST_OUTPUT_TOKENS, _OUTPUT_MEMORY = 256, 0.8


class Phase:
    """It starts in TP. Without a policy, it flips only when asked."""

    def __init__(
        self, scheduler: Scheduler, maintainer: Maintainer, stages: int, cost: FlipCost, policy: FlipPolicy | None
    ) -> None:
        self._scheduler, self._maintainer, self._stages = scheduler, maintainer, stages
        self._cost, self._policy = cost, policy
        self._is_asked = False  # Whether the flip that is due is not the policy's.
        self._refusal: str | None = None  # Of such a one, until its asker has heard.
        self._held_until_s = self._began_s = 0.0  # The second is of the oldest step's own time.
        self._idle_since_s: float | None = None
        self._usual_output = float(_FIRST_OUTPUT_TOKENS)
        self._stats = PhaseStats()
        self._update(threshold_tokens=self._threshold())
        scheduler.gives_way = self._weigh

    @property
    def is_flipping(self) -> bool:
        return self._stats.flipping

    @property
    def deadline_s(self) -> float | None:
        """When an idle pipeline goes back to TP."""
        if self._policy is None or self._stats.layout == "tp" or self._idle_since_s is None:
            return None
        return max(self._idle_since_s + self._trip_s, self._held_until_s)

    def reach(self, layout: Layout, now_s: float) -> tuple[bool, str | None]:
        """Whether the wait for it is over, and the refusal if it ended with one. Between steps; ask again until so."""
        refusal, self._refusal = self._refusal, None
        if self._stats.layout == layout or refusal:
            self._held_until_s = now_s + HOLD_S
            self._update(flipping=False)
            return True, refusal
        self._is_asked = True
        self._update(flipping=True)
        return False, None

    def tend(self, now_s: float) -> None:
        """In each turn. A flip comes a turn after it is wanted, so that a report tells of it first."""
        scheduler = self._scheduler
        if scheduler.requests and self._idle_since_s is not None:
            if self._policy and self._stats.layout == "tp" and now_s - self._idle_since_s >= self._trip_s:
                self._policy.observe_rest()
            self._idle_since_s = None
        self._note_idleness(now_s)
        rests = (deadline_s := self.deadline_s) is not None and deadline_s <= now_s
        if self.is_flipping and scheduler.is_between_steps:
            if self._is_asked or rests or self._pays(now_s):  # The request that it was for may be gone.
                self._flip(now_s)
            self._is_asked = False
            self._update(flipping=False)
        elif rests:
            self._update(flipping=True)

    def observe(self, step: Step, result: StepResult, now_s: float) -> None:
        """After the scheduler has taken the result."""
        self._note_idleness(now_s)
        seconds, self._began_s = now_s - self._began_s, now_s
        if self._policy is None or result.failures or not step.runs:
            return
        plan, streams = step.plan, self._streams()
        for request in (run.request for run in step.runs if run.request.finished):
            self._usual_output += (1 - _OUTPUT_MEMORY) * (_output(request) - self._usual_output)
        prompts = list(zip(plan.starts[step.decodes :], plan.counts[step.decodes :], strict=True))
        work = self._policy.prompts(prompts) if prompts else Work()
        if prompts:
            runs = self._scheduler.prefilling.keys() | step.runs[step.decodes :]
            whole = [(run.cached, run.prefill_end - run.cached) for run in runs]
            work = work._replace(chunks_in_a_row=self._policy.prompts(whole + self._queued()).chunks_in_a_row)
        if step.decodes:
            count = max(len(streams), step.decodes)
            tokens = step.decodes + sum(len(verdict.tokens) for verdict in result.verdicts.values())
            context = sum(plan.starts[: step.decodes]) * count // step.decodes
            work = work._replace(streams=count, context=context, rounds=tokens / count)
        self._policy.observe_step(self._stats.layout, work, seconds, self._trip_s)
        if prompts:
            self._update(threshold_tokens=self._threshold())

    @property
    def _trip_s(self) -> float:
        return 2 * self._cost.seconds(self._scheduler.ledger.in_use)

    def _note_idleness(self, now_s: float) -> None:
        if self._idle_since_s is None and not self._scheduler.requests:
            self._idle_since_s = now_s

    def _weigh(self, now_s: float) -> bool:
        """After admission, so that a new prompt's first chunk is already in the better layout."""
        if not self._scheduler.in_flight:
            self._began_s = max(self._began_s, now_s)
        if self._pays(now_s):
            self._update(flipping=True)
        return self.is_flipping

    def _pays(self, now_s: float) -> bool:
        if self._policy is None or now_s < self._held_until_s:
            return False
        scheduler = self._scheduler
        rows = [(run.scheduled, run.unscheduled_prompt) for run in scheduler.prefilling if run.unscheduled_prompt]
        ahead = self._policy.prompts(rows + self._queued()) if rows else self._decodes_ahead()
        return self._policy.pays(self._stats.layout, ahead, self._trip_s, now_s)

    def _queued(self) -> list[tuple[int, int]]:
        """Prompts that have a slot and room, and wait only for their turn, are as good as admitted."""
        scheduler, ledger, rows = self._scheduler, self._scheduler.ledger, []
        size, count = ledger.page_size, min(len(scheduler.free_slots), _MOST_QUEUED) if scheduler.waits_for_turn else 0
        room = ledger.available * size
        for request in islice(scheduler.waiting, count):
            cached = ledger.tree.resumable(ledger.match(request.inputs, request.reusable_tokens)).depth * size
            if (room := room - len(request.tokens) + cached) < 0:
                break
            rows.append((cached, len(request.tokens) - cached))
        return rows

    def _streams(self) -> list[Request]:
        return [run.request for run in self._scheduler.running if not run.unscheduled_prompt]

    def _decodes_ahead(self) -> Work:
        if not (streams := self._streams()):
            return Work()
        left = list(map(self._tokens_left, streams))
        rounds = min(left) if self._scheduler.waiting else sum(left) / len(left)  # The first end lets a prompt in.
        return Work(streams=len(streams), context=sum(len(one.tokens) for one in streams), rounds=rounds)

    def _tokens_left(self, request: Request) -> float:
        """One that may stop is taken to end like those before it, or once past that, to go on for as long again."""
        most, done = request.limit - len(request.tokens), _output(request)
        return min(most, max(self._usual_output - done, done)) if request.sampling.stop_token_ids else most

    def _flip(self, now_s: float) -> None:
        scheduler, stats, to = self._scheduler, self._stats, other_than(self._stats.layout)
        outcome = self._maintainer.maintain(Flip(to, scheduler.ledger.ids_in_use()))
        if outcome.refusal:
            self._refusal, self._held_until_s = outcome.refusal if self._is_asked else None, now_s + HOLD_S
            self._update(refusals=stats.refusals + 1)
            return
        self._began_s = now_s + outcome.seconds
        scheduler.take_layout(self._stages if to == "pp" else 1)
        self._cost.observe(scheduler.ledger.in_use, outcome.seconds)
        if self._policy and not self._is_asked:
            self._policy.observe_flip(to, outcome.seconds, now_s)
        seconds = {"seconds": stats.seconds + outcome.seconds, "last_seconds": outcome.seconds}
        self._update(layout=to, flips=stats.flips + 1, threshold_tokens=self._threshold(), **seconds)

    def _threshold(self) -> int | None:
        return self._policy.threshold_tokens(self._trip_s, self._scheduler.max_tokens) if self._policy else None

    def _update(self, **changes: object) -> None:
        self._scheduler.phase = self._stats = replace(self._stats, **changes)


def _output(request: Request) -> int:
    return len(request.tokens) - request.prompt_len
