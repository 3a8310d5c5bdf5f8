"""A sequence as the scheduler sees it: a `Request` for life, and a `Run` for each time that it is admitted."""

from __future__ import annotations

from array import array
from dataclasses import dataclass

from ledgerserve.mem_cache.ledger import Lease
from ledgerserve.mem_cache.radix_tree import Tokens
from ledgerserve.protocol.messages import Submit
from ledgerserve.protocol.sampling import Sampling


@dataclass(slots=True, eq=False)
class Request:
    """Holds no pages: only a `Run` can."""

    id: int
    age_rank: int  # The order of first arrival, kept across retractions. Lower is older.
    arrived_s: float
    priority: int
    salt: str
    sampling: Sampling
    tokens: Tokens  # The prompt, then the confirmed output.
    prompt_len: int
    limit: int  # Prompt + output limit.
    span: int  # The most tokens that it will compute. Its last output token is never fed back.
    score_from: int  # The next prompt position that is owed a logprob; `prompt_len` if none is.
    retractions: int = 0
    finished: bool = False
    run: Run | None = None

    @classmethod
    def arrive(cls, submit: Submit, age_rank: int, now_s: float) -> Request:
        work = submit.work
        prompt_len = len(work.tokens)
        limit = prompt_len + work.max_new_tokens
        return cls(
            id=submit.id,
            age_rank=age_rank,
            arrived_s=now_s,
            priority=work.priority,
            salt=work.cache_salt,
            sampling=work.sampling,
            tokens=array("i", work.tokens),
            prompt_len=prompt_len,
            limit=limit,
            span=max(limit - 1, prompt_len),
            score_from=prompt_len if work.score_from is None else min(work.score_from, prompt_len),
        )

    @property
    def reusable_tokens(self) -> int:
        """How much may come from the cache, which holds no logits: those are needed to score, and to sample."""
        return (self.score_from if self.score_from < self.prompt_len else len(self.tokens)) - 1


@dataclass(slots=True, eq=False)
class Run:
    """A request with a slot and a lease. Positions: computed <= scheduled <= request.span."""

    request: Request
    slot: int
    lease: Lease
    prefill_end: int  # The tokens known at admission. Beyond them, each step samples the next one's input.
    computed: int  # Confirmed by a finished step.
    scheduled: int  # Handed to a step, finished or not.
    mapped: int = 0  # The tokens that the worker's copy of the page table covers.
    last_step: int = -1  # The last step that it was put in; -1 before it has joined the worker.
    stopped: bool = False  # It gets no more steps, and is released when its last one ends.
    failed: bool = False  # Nothing beyond `computed` can be trusted.

    @property
    def unscheduled_prompt(self) -> int:
        return max(self.prefill_end - self.scheduled, 0)
