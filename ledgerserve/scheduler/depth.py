"""How many tokens each sequence should have proposed in the next step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ledgerserve.config.settings import MAX_DRAFT_DEPTH, Config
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


class FixedDepth:
    def __init__(self, depth: int) -> None:
        self._depth = depth

    def choose(self, decodes: list[Run], prompt_tokens: int) -> dict[Run, int]:
        return dict.fromkeys(decodes, self._depth)

    def observe(self, plan: StepPlan, runs: list[Run], result: StepResult) -> None:
        """It learns nothing."""


@dataclass(slots=True)
class _AcceptanceTally:
    """Fading counts of the proposals that were judged: those accepted, and the first of a row that was not."""

    accepted: float = 0.0
    judged: float = 0.0

    def add(self, verdict: Verdict) -> None:
        self.accepted += len(verdict.tokens)
        self.judged += min(len(verdict.tokens) + 1, verdict.proposed)

    def fade(self, memory: float) -> None:
        self.accepted *= memory
        self.judged *= memory

    def rate(self, prior: float, weight: float = _PRIOR_WEIGHT) -> float:
        return (self.accepted + weight * prior) / (self.judged + weight)


@dataclass(slots=True)
class _Record:
    request_id: int
    grade: int  # Its chance that a proposal is accepted, in parts of `_GRADES`.
    tally: _AcceptanceTally
    offered: float = 1.0  # How often the drafter has anything to propose.
    probe: tuple[float, float] | None = (
        None  # If its next draft is one: the cost, and what an accepted token gives back.
    )


class _PlainStep(NamedTuple):
    """A step without proposals."""

    rows: int
    tokens: int
    context: int
    token_s: float  # What a decoded token costs, were there no prefill.
    recurrent: bool


@dataclass(slots=True)
class _Group:
    """The sequences of one grade."""

    rate: float
    runs: list[Run]
    offered: float = 0.0
    depth: int = 0
    chance: float = 1.0  # That its proposals so far are all accepted.


class _Option(NamedTuple):
    """A step with proposals, as it is expected to go."""

    token_s: float
    drafting_s: float
    groups: int = 0  # In the draft's last pass.
    asked: int = 0
    gained: float = 0.0
    verified: float = 0.0


def _lags(run: Run) -> bool:
    return not all(hold.group.rewinds for hold in run.lease.holds.values())


class AdaptiveDepth:
    """Adds proposals, the likeliest first, for as long as they raise the step's expected tokens per second."""

    def __init__(self, config: Config, lag: Lag) -> None:
        """`lag` gives the tokens that a run's draft must compute before it can propose."""
        self._lag, self._most = lag, config.most_proposals
        self._target, self._draft = CostCurve(), CostCurve()
        self._records: dict[int, _Record] = {}  # By slot.
        self._everyone = _AcceptanceTally()
        self._stall_s = 0.0
        self._steps = self._probe_turn = 0
        self._probe_credit_s = 0.0
        self._saving_up = False

    def choose(self, decodes: list[Run], prompt_tokens: int) -> dict[Run, int]:
        """Leaves out those at depth zero. The step also has `prompt_tokens` of prefill, and may never be launched."""
        rows, context = len(decodes), sum([run.scheduled for run in decodes])
        token_s, recurrent = self._target.seconds(rows, context) / rows, _lags(decodes[0])
        step = _PlainStep(rows, rows + prompt_tokens, context, token_s, recurrent)
        if decodes[0].scheduled > decodes[0].computed:  # So steps overlap here, and one with drafts cannot.
            self._stall_s = _LOST_OVERLAP_S
        self._saving_up = False
        if self._verifying_s(step, 1) >= _FULL_LOAD * step.token_s:
            return {}
        depths, saved_s = self._best(decodes, step)
        ready = [run for run in depths if self._catching_up_s(run) <= saved_s * _expected_output(run)]
        if len(ready) < len(depths):
            depths, _ = self._best(ready, step)
        if len(depths) < rows and sum(depths.values()) < self._most:
            self._add_probe(decodes[self._probe_turn % rows], depths, step)
        return depths

    def observe(self, plan: StepPlan, runs: list[Run], result: StepResult) -> None:
        """Every finished step; `runs` are its rows."""
        if result.failures or not runs:
            return
        verdicts = result.verdicts
        proposals = sum(verdict.proposed for verdict in verdicts.values())
        tokens = sum(plan.counts) + proposals
        # Prompt tokens need no logits, so they say less about what a proposal costs.
        has_prompts = plan.new_sequences or not all(plan.samples) or max(plan.counts) > MAX_DRAFT_DEPTH
        noise = 4 * NOISE if has_prompts else NOISE
        self._target.observe([(tokens, sum(plan.starts))], result.seconds - result.draft_seconds, noise)
        if self._saving_up:
            self._probe_credit_s += _PROBE_SHARE * result.seconds
        self._steps += 1
        if self._steps % _FADING_STEPS == 0:
            self._fade([run for row, run in enumerate(runs) if row not in verdicts])
        if not plan.drafts:
            return
        self._draft.observe(_draft_passes(plan, verdicts), result.draft_seconds)
        if proposals:
            self._everyone.fade(0.95)
        for row, verdict in verdicts.items():
            self._learn(self._record(runs[row]), verdict)
        for draft in plan.drafts:
            self._pay_probe(self._record(runs[draft.row]), verdicts.get(draft.row))

    def _best(self, runs: list[Run], step: _PlainStep) -> tuple[dict[Run, int], float]:
        """Also gives the seconds that this saves on each token. Every draft is taken to have caught up."""
        best, groups = _Option(step.token_s, self._stall_s), self._groups(runs)
        going = groups
        for depth in range(1, MAX_DRAFT_DEPTH + 1):
            deeper = self._deepen(best, going, depth, step)
            if deeper.token_s >= best.token_s:
                break
            best, going = deeper, going[: deeper.groups]
            for group in going:
                group.depth = depth
        return {run: group.depth for group in groups if group.depth for run in group.runs}, step.token_s - best.token_s

    def _deepen(self, before: _Option, groups: list[_Group], depth: int, step: _PlainStep) -> _Option:
        """One more pass of the draft, for as many of the groups as gain from it."""
        option, rows = before._replace(groups=0, token_s=math.inf), 0.0
        for group in groups:
            group.chance *= (_CONVICTION * group.rate + depth - 1) / (_CONVICTION + depth - 1)
            rows += group.offered
            asked = option.asked + len(group.runs)
            gained = option.gained + group.offered * group.chance
            # A recurrent state is fed what was accepted once more.
            verified = option.verified + group.offered * (1 + step.recurrent * group.chance)
            drafting_s = before.drafting_s + self._drafting_s(step, rows)
            step_s = step.token_s * step.rows + _CAUTION * (self._verifying_s(step, verified) + drafting_s)
            if asked > self._most or (token_s := step_s / (step.rows + gained)) >= option.token_s:
                break
            option = _Option(token_s, drafting_s, option.groups + 1, asked, gained, verified)
        return option

    def _groups(self, runs: list[Run]) -> list[_Group]:
        """The likeliest first."""
        by_grade: dict[int, _Group] = {}
        for run in runs:
            record = self._record(run)
            record.probe = None  # Its step was never launched.
            if (group := by_grade.get(record.grade)) is None:
                group = by_grade[record.grade] = _Group(record.grade / _GRADES, [])
            group.runs.append(run)
            group.offered += record.offered
        return [by_grade[grade] for grade in sorted(by_grade, reverse=True) if grade]

    def _add_probe(self, run: Run, depths: dict[Run, int], step: _PlainStep) -> None:
        """Without proposals nothing is measured, and a sequence at depth zero would stay there."""
        if run not in depths:
            cost_s = self._catching_up_s(run) + self._drafting_s(step, 1) + self._stall_s
            cost_s += self._verifying_s(step, self._record(run).offered)
            if cost_s <= self._probe_credit_s:
                depths[run], self._record(run).probe = 1, (cost_s, step.token_s)
                return
            self._saving_up = True
        self._probe_turn += 1

    def _pay_probe(self, record: _Record, verdict: Verdict | None) -> None:
        if record.probe:
            (cost_s, token_s), record.probe = record.probe, None
            self._probe_credit_s -= cost_s
            if verdict and verdict.tokens:
                self._probe_credit_s += min(token_s, cost_s)
            else:
                self._probe_turn += 1

    def _verifying_s(self, step: _PlainStep, proposals: float) -> float:
        return self._target.seconds(step.tokens + proposals, 0) - self._target.seconds(step.tokens, 0)

    def _drafting_s(self, step: _PlainStep, rows: float) -> float:
        return self._draft.seconds(rows, rows * step.context / step.rows) if rows else 0.0

    def _catching_up_s(self, run: Run) -> float:
        return max(self._lag(run) - 2, 0) * self._draft.per_token

    def _record(self, run: Run) -> _Record:
        record = self._records.get(run.slot)
        if record is None or record.request_id != run.request.id:
            record = self._records[run.slot] = _Record(run.request.id, _grade(self._usual_rate), _AcceptanceTally())
        return record

    def _learn(self, record: _Record, verdict: Verdict) -> None:
        record.offered = max(0.8 * record.offered + 0.2 * (verdict.proposed > 0), 0.05)
        if verdict.proposed:
            self._everyone.add(verdict)
            record.tally.fade(0.9)
            record.tally.add(verdict)
            record.grade = _grade(record.tally.rate(self._usual_rate))

    def _fade(self, idle: list[Run]) -> None:
        """Or bad luck would keep a sequence at depth zero while others like it gain."""
        usual = self._usual_rate
        for record in map(self._record, idle):
            record.tally.fade(0.5)
            record.grade = _grade(record.tally.rate(usual))

    @property
    def _usual_rate(self) -> float:
        return self._everyone.rate(prior=0.7, weight=2)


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


def depth_policy(config: Config, lag: Lag) -> FixedDepth | AdaptiveDepth:
    return FixedDepth(config.speculative_num_steps) if config.speculative_num_steps else AdaptiveDepth(config, lag)
