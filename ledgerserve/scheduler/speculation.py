"""The scheduler's side of speculation: lookahead pages, and a standalone draft model's own cursor."""

from ledgerserve.config.settings import Config
from ledgerserve.mem_cache.ledger import Ledger
from ledgerserve.protocol.messages import Acceptance
from ledgerserve.protocol.step import Draft, StepPlan, StepResult
from ledgerserve.scheduler.depth import depth_policy
from ledgerserve.scheduler.request import Run


class Speculation:
    def __init__(self, config: Config, ledger: Ledger, chunk_tokens: int) -> None:
        self.policy = depth_policy(config, self._lag)
        self.acceptance = Acceptance()
        # A head computes its KV from each pass of the target, so it never lags. N-grams have none.
        self._has_cursor = config.speculative_algorithm == "STANDALONE"
        self._ledger, self._chunk_tokens = ledger, chunk_tokens

    def drafts(self, decodes: list[Run], depths: dict[Run, int]) -> list[Draft]:
        """For runs with no step in flight. A draft that lags catches up, by a chunk a step, before it proposes."""
        drafts, budget = [], self._chunk_tokens
        for row, run in enumerate(decodes):
            known = len(run.request.tokens)
            if (depth := min(depths.get(run, 0), run.request.span - known)) <= 0:
                continue
            start = count = 0
            if self._has_cursor:
                start = self._skip_cached(run)
                count = min(known - start, budget + 2)  # One that keeps up is two tokens behind at most.
                budget -= max(count - 2, 0)
            # Lookahead is optional work: no one is retracted for it.
            if (count and start + count < known) or not self._ledger.grow(run.lease, known + depth, run.computed):
                depth = 0
            if count or depth:
                drafts.append(Draft(row, start, count, depth))
        return drafts

    def commit(self, plan: StepPlan, runs: list[Run], result: StepResult) -> None:
        """Before the step's tokens are added to the requests."""
        self.policy.observe(plan, runs, result)
        for draft in plan.drafts:
            run, verdict, kept_proposals = runs[draft.row], result.verdicts.get(draft.row), 0
            if run.failed:
                continue
            if verdict and verdict.proposed:
                run.request.acceptance = run.request.acceptance.plus(verdict.proposed, len(verdict.tokens))
                self.acceptance = self.acceptance.plus(verdict.proposed, len(verdict.tokens))
                kept_proposals = min(len(verdict.tokens), verdict.proposed - 1)  # It never computes its last one.
            if draft.count:
                run.draft_computed = draft.start + draft.count + kept_proposals
                size = self._ledger.page_size
                self._ledger.pool.drafted.update(run.lease.pages[draft.start // size : run.draft_computed // size])

    def _lag(self, run: Run) -> int:
        """The known tokens that the draft must compute before it can propose."""
        return len(run.request.tokens) - self._skip_cached(run) if self._has_cursor else 0

    def _skip_cached(self, run: Run) -> int:
        """The draft's cached prefix is the pages that hold its KV. The target's may be longer."""
        size = self._ledger.page_size
        filled = self._ledger.drafted_pages(run.lease, run.draft_computed // size)
        return max(run.draft_computed, min(filled * size, len(run.request.tokens) - 1))
