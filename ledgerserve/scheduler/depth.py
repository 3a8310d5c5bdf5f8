"""How many tokens each sequence should have proposed in the next step."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ledgerserve.protocol.config import Config
from ledgerserve.protocol.speculation_rules import MAX_DRAFT_DEPTH, most_proposals
from ledgerserve.protocol.step import StepPlan, StepResult, Verdict
from ledgerserve.scheduler.cost_curve import NOISE, CostCurve
from ledgerserve.scheduler.request import Run

_GRADES = 25  # Sequences with about the same acceptance are planned as one.
_CONVICTION = 8  # Text is easy in stretches: each accepted proposal weighs against this many earlier ones.
_PRIOR_WEIGHT = 5  # In proposals: how far a sequence is taken to be like the others.
_FADING_STEPS = 8
_CAUTION = 1.1  # On what speculation is expected to cost.
_FULL_LOAD = 0.85  # No proposal pays once one more token costs this share of the mean token.
_LOST_OVERLAP_S = 0.001  # The host's turn, for which a device waits after a step with drafts.
_EXPECTED_OUTPUT = 256  # Tokens still to come, as far as the limit allows, beyond as many again as are out.
_PROBE_SHARE = 0.015  # Of the time, which may be spent on sequences that are thought not to be worth it.

Lag = Callable[[Run], int]


class DepthPolicy(Protocol):
    def choose(self, decodes: list[Run], prompt_tokens: int) -> dict[Run, int]:
        """Leaves out those at depth zero. The step also has `prompt_tokens` of prefill, and may never be launched."""

    def observe(self, plan: StepPlan, runs: list[Run], result: StepResult) -> None:
        """Every finished step; `runs` are its rows."""


class FixedDepth:
    def __init__(self, depth: int) -> None:
        self._depth = depth

    def choose(self, decodes: list[Run], prompt_tokens: int) -> dict[Run, int]:
        return dict.fromkeys(decodes, self._depth)

    def observe(self, plan: StepPlan, runs: list[Run], result: StepResult) -> None:
        """It learns nothing."""


@dataclass(slots=True)
class _Tally:
    """Fading counts of the proposals that were judged: those accepted, and the first of a row that was not."""

    accepted: float = 0.0
    judged: float = 0.0

    def add(self, verdict: Verdict, memory: float) -> None:
        self.fade(memory)
        self.accepted += len(verdict.tokens)
        self.judged += min(len(verdict.tokens) + 1, verdict.proposed)

    def fade(self, memory: float) -> None:
        self.accepted *= memory
        self.judged *= memory

    def rate(self, prior: float) -> float:
        return (self.accepted + _PRIOR_WEIGHT * prior) / (self.judged + _PRIOR_WEIGHT)


@dataclass(slots=True)
class _Record:
    request_id: int
    grade: int  # Its chance that a proposal is accepted, in parts of `_GRADES`.
    tally: _Tally
    offered: float = 1.0  # How often the drafter has anything to propose.


class _Load(NamedTuple):
    """A step without proposals."""

    rows: int
    tokens: int
    context: int
    token_s: float  # What a decoded token costs, were there no prefill.


class AdaptiveDepth:
    """Takes the likeliest proposals, for as long as they raise the step's expected tokens per second."""

    def __init__(self, config: Config, lag: Lag) -> None:
        """`lag` gives the tokens that a run's draft must compute before it can propose."""
        self._lag, self._most = lag, most_proposals(config)
        self._target, self._draft = CostCurve(), CostCurve()
        self._records: dict[int, _Record] = {}  # By slot.
        self._everyone = _Tally()
        self._stall_s = 0.0
        self._steps = self._probe_turn = 0
        self._probe: tuple[Run, float, float] | None = None  # With its cost, and what an accepted token gives back.
        self._probe_credit_s = 0.0
        self._saving_up = False

    def choose(self, decodes: list[Run], prompt_tokens: int) -> dict[Run, int]:
        rows, context = len(decodes), sum([run.scheduled for run in decodes])
        load = _Load(rows, rows + prompt_tokens, context, self._target.seconds(rows, context) / rows)
        if decodes[0].scheduled > decodes[0].computed:  # So steps overlap here, and one with drafts cannot.
            self._stall_s = _LOST_OVERLAP_S
        self._probe, self._saving_up = None, False
        if self._verifying_s(load, 1) >= _FULL_LOAD * load.token_s:
            return {}
        depths, saved_s = self._best(decodes, load)
        ready = [run for run in depths if self._catching_up_s(run) <= saved_s * _expected_output(run)]
        if len(ready) < len(depths):
            depths, _ = self._best(ready, load)
        if len(depths) < rows and sum(depths.values()) < self._most:
            self._add_probe(decodes[self._probe_turn % rows], depths, load)
        return depths

    def observe(self, plan: StepPlan, runs: list[Run], result: StepResult) -> None:
        if result.failures or not runs:
            return
        verdicts = result.verdicts
        tokens = sum(plan.counts) + sum(verdict.proposed for verdict in verdicts.values())
        # Prompt tokens need no logits, so they say less about what a proposal costs.
        noise = 4 * NOISE if plan.joins or not all(plan.samples) or max(plan.counts) > MAX_DRAFT_DEPTH else NOISE
        self._target.observe([(tokens, sum(plan.starts))], result.seconds - result.draft_seconds, noise)
        if self._saving_up:
            self._probe_credit_s += _PROBE_SHARE * result.seconds
        self._steps += 1
        if self._steps % _FADING_STEPS == 0:
            self._fade([run for row, run in enumerate(runs) if row not in verdicts])
        if not plan.drafts:
            return
        self._draft.observe(_draft_passes(plan, verdicts), result.draft_seconds)
        for row, verdict in verdicts.items():
            self._learn(self._record(runs[row]), verdict)
        for draft in plan.drafts if self._probe else ():
            self._pay_probe(runs[draft.row], verdicts.get(draft.row))

    def _best(self, runs: Iterable[Run], load: _Load) -> tuple[dict[Run, int], float]:
        """Also gives the seconds that this saves on each token. Every draft is taken to have caught up."""
        members: dict[int, list[Run]] = defaultdict(list)
        offered: dict[int, float] = defaultdict(float)
        recurrent = False
        for run in runs:
            if (record := self._record(run)).grade:
                members[record.grade].append(run)
                offered[record.grade] += record.offered
                recurrent = run.lease.state is not None
        # Each grade's next proposal, by its chance of being accepted with all before it.
        next_ones = [(-grade / _GRADES, grade, 1) for grade in members]
        heapq.heapify(next_ones)
        rows_in_pass, plain_s = [0.0] * (MAX_DRAFT_DEPTH + 1), load.token_s * load.rows
        asked, verified, gained, drafting_s, misses = 0, 0.0, 0.0, self._stall_s, 0
        best_s, best, tried = load.token_s, {}, {}
        # One that does not pay may open a pass of the draft that the other grades then share.
        while next_ones and misses < len(members):
            minus_chance, grade, depth = heapq.heappop(next_ones)
            chance, rows, asked = -minus_chance, offered[grade], asked + len(members[grade])
            if asked > self._most:
                break
            tried[grade] = depth
            gained += rows * chance
            verified += rows * (1 + recurrent * chance)  # A recurrent state is fed what was accepted once more.
            drafting_s -= self._drafting_s(load, rows_in_pass[depth])
            rows_in_pass[depth] += rows
            drafting_s += self._drafting_s(load, rows_in_pass[depth])
            token_s = (plain_s + _CAUTION * (self._verifying_s(load, verified) + drafting_s)) / (load.rows + gained)
            misses += 1
            if token_s < best_s:
                best_s, best, misses = token_s, dict(tried), 0
            if depth < MAX_DRAFT_DEPTH:
                following = (_CONVICTION * grade / _GRADES + depth) / (_CONVICTION + depth)
                heapq.heappush(next_ones, (minus_chance * following, grade, depth + 1))
        return {run: depth for grade, depth in best.items() for run in members[grade]}, load.token_s - best_s

    def _add_probe(self, run: Run, depths: dict[Run, int], load: _Load) -> None:
        """Without proposals nothing is measured, and a sequence at depth zero would stay there."""
        if run not in depths:
            cost_s = self._catching_up_s(run) + self._drafting_s(load, 1) + self._stall_s
            cost_s += self._verifying_s(load, self._record(run).offered)
            if cost_s <= self._probe_credit_s:
                depths[run], self._probe = 1, (run, cost_s, load.token_s)
                return
            self._saving_up = True
        self._probe_turn += 1

    def _pay_probe(self, run: Run, verdict: Verdict | None) -> None:
        if self._probe and self._probe[0] is run:
            _, cost_s, token_s = self._probe
            self._probe_credit_s -= cost_s
            if verdict and verdict.tokens:
                self._probe_credit_s += min(token_s, cost_s)
            else:
                self._probe_turn += 1

    def _verifying_s(self, load: _Load, proposals: float) -> float:
        return self._target.seconds(load.tokens + proposals, 0) - self._target.seconds(load.tokens, 0)

    def _drafting_s(self, load: _Load, rows: float) -> float:
        return self._draft.seconds(rows, rows * load.context / load.rows) if rows else 0.0

    def _catching_up_s(self, run: Run) -> float:
        return max(self._lag(run) - 2, 0) * self._draft.per_token

    def _record(self, run: Run) -> _Record:
        record = self._records.get(run.slot)
        if record is None or record.request_id != run.request.id:
            record = self._records[run.slot] = _Record(run.request.id, _grade(self._usual_rate), _Tally())
        return record

    def _learn(self, record: _Record, verdict: Verdict) -> None:
        record.offered = max(0.8 * record.offered + 0.2 * (verdict.proposed > 0), 0.05)
        if verdict.proposed:
            self._everyone.add(verdict, memory=0.99)
            record.tally.add(verdict, memory=0.9)
            record.grade = _grade(record.tally.rate(self._usual_rate))

    def _fade(self, idle: list[Run]) -> None:
        """Or bad luck would keep a sequence at depth zero while others like it gain."""
        usual = self._usual_rate
        for record in map(self._record, idle):
            record.tally.fade(0.5)
            record.grade = _grade(record.tally.rate(usual))

    @property
    def _usual_rate(self) -> float:
        return self._everyone.rate(prior=0.7)


def _grade(rate: float) -> int:
    return min(round(rate * _GRADES), _GRADES - 1)


def _expected_output(run: Run) -> int:
    request, known = run.request, len(run.request.tokens)
    return min(request.limit - known, _EXPECTED_OUTPUT + known - request.prompt_len)


def _draft_passes(plan: StepPlan, verdicts: dict[int, Verdict]) -> list[tuple[float, float]]:
    """The tokens and context of each. The first catches up, and each further one has the chains that are that long."""
    tokens, contexts = [0.0] * MAX_DRAFT_DEPTH, [0.0] * MAX_DRAFT_DEPTH
    for draft in plan.drafts:
        tokens[0] += max(draft.count - 1, 0)
        for index in range(max(verdicts[draft.row].proposed, 1) if draft.depth else 1):
            tokens[index] += 1
            contexts[index] += plan.starts[draft.row]
    return [(count, context) for count, context in zip(tokens, contexts, strict=True) if count]


def depth_policy(config: Config, lag: Lag) -> DepthPolicy:
    return FixedDepth(config.speculative_num_steps) if config.speculative_num_steps else AdaptiveDepth(config, lag)
