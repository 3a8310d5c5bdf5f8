"""A step between its launch and its result."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from ledgerserve.model_executor.backends.base import Backend, Mark
from ledgerserve.model_executor.drafters.base import Proposals
from ledgerserve.model_executor.routed_experts import Reading
from ledgerserve.model_executor.sampling.sampler import Drawing, Sampler
from ledgerserve.model_executor.sampling.scoring import NOT_FINITE, Scoring
from ledgerserve.protocol.errors import Failure
from ledgerserve.protocol.step import StepPlan, StepResult


class LaunchedStep:
    """Holds what the device will fill in. It is in `in_flight` from `close` until its result has been read."""

    def __init__(
        self, plan: StepPlan, backend: Backend[Any, Any], sampler: Sampler, in_flight: "deque[LaunchedStep]"
    ) -> None:
        self.plan, self._backend, self._sampler, self._in_flight = plan, backend, sampler, in_flight
        self.drawings: list[tuple[list[int], Drawing]] = []  # Each with the plan's rows that it is about.
        self.scorings: list[tuple[Sequence[int], Scoring]] = []  # Of prompt tokens.
        self.experts: dict[int, Reading] = {}  # By row.
        self.failure: str | None = None  # Of the whole step.
        self.proposals: Proposals = {}  # Without the rows that got none.
        self.drafted: Mark | None = None  # When the drafter was done.
        self.verified: Mark | None = None  # When its proposals had been judged, which was waited for.
        self.encoding: Mark | None = None  # When the vision tower began.
        self.result = StepResult([0] * len(plan.slots), 0.0)  # Complete only once it has been read.
        self._is_read = False
        self._start = self._end = backend.mark()

    def close(self) -> None:
        """What a device does after verifying gives the host nothing to wait for."""
        reached = self.verified if self._backend.asynchronous and not self.encoding else None
        self._end = reached or self._backend.mark()
        self._in_flight.append(self)

    def wait(self) -> StepResult:
        """May be called again. Earlier steps are read first, so that the slots' tokens have no gaps."""
        while not self._is_read:
            self._in_flight.popleft()._read()
        return self.result

    def _read(self) -> None:
        if self._end is not self.verified:
            self._end.wait()
        result, self._is_read = self.result, True
        result.seconds = (self.encoding or self._end).seconds_since(self._start)
        if self.encoding:
            result.encode_seconds = self._end.seconds_since(self.encoding)
        if self.drafted:
            result.draft_seconds = self.drafted.seconds_since(self._start)
        result.experts = {row: reading.read() for row, reading in self.experts.items()}
        for scored_rows, scoring in self.scorings:
            for row, scores in zip(scored_rows, scoring.read(), strict=True):
                if scores is None:
                    result.failures[row] = Failure(NOT_FINITE)
                else:
                    result.prompt_logprobs.setdefault(row, []).append(scores)
        for row in result.failures:
            result.prompt_logprobs.pop(row, None)
        for rows, drawing in self.drawings:
            sampled = self._sampler.read(drawing)
            for row, token in zip(rows, sampled.tokens, strict=True):
                result.tokens[row] = token
            for index, logprobs in sampled.logprobs.items():
                result.logprobs[rows[index]] = logprobs
            for index, failure in sampled.failures.items():
                result.failures[rows[index]] = failure
        for row in result.failures:
            result.verdicts.pop(row, None)
        # Only now: what was drawn before the failure had to be read, or its placeholder tokens would stay.
        if self.failure:
            failures = dict.fromkeys(range(len(result.tokens)), Failure(self.failure))
            self.result = StepResult(result.tokens, result.seconds, failures=failures)
            self.result.encode_seconds, self.result.encode_failure = result.encode_seconds, result.encode_failure
