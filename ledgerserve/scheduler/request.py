"""A sequence as the scheduler sees it: a `Request` for life, and a `Run` for each time that it is admitted."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field

from msgspec.structs import replace

from ledgerserve.mem_cache.ledger import Lease
from ledgerserve.mem_cache.node import Tokens
from ledgerserve.protocol.copies import CopyKind
from ledgerserve.protocol.inputs import Inputs
from ledgerserve.protocol.messages import Acceptance, BlockReason, Submit

_MOVED_HEAD_START = 2**62


class Request:
    """Holds no pages: only a `Run` can."""

    def __init__(self, submit: Submit, age_rank: int, now_s: float, blocked_on: set[BlockReason]) -> None:
        sequence, self.id, self.arrived_s = submit.sequence, submit.id, now_s
        self.moved = sequence.moved
        # The order of first arrival, kept across retractions. Lower is older.
        self.age_rank = age_rank - _MOVED_HEAD_START if self.moved else age_rank
        self.blocked_on = blocked_on  # It enters the queue once there is none.
        self.priority, self.in_bulk, self.sampling = sequence.priority, sequence.in_bulk, sequence.sampling
        # The prompt, then the confirmed output. The choices of a prompt share it until they `append`.
        self.tokens: Tokens = sequence.tokens if isinstance(sequence.tokens, array) else array("i", sequence.tokens)
        self.inputs = Inputs(self.tokens, sequence.cache_salt, sequence.images, sequence.adapter)
        self.prompt_len = prompt_len = len(self.tokens)
        self.limit = prompt_len + sequence.max_new_tokens
        self.span = max(self.limit - 1, prompt_len)  # The most that it computes: the last output is never fed back.
        # The next prompt position that is owed a logprob; `prompt_len` if none is.
        self.score_from = prompt_len if sequence.score_from is None else min(sequence.score_from, prompt_len)
        self.pool, self.whole = sequence.pool, sequence.is_whole
        # Until it is done with. On the prefill side, `first_page` is the next page to send.
        self.kv_transfer = sequence.kv_transfer
        self.retractions, self.acceptance = 0, Acceptance()
        self.avoids_tiers = False  # A load failed.
        self.started = self.finished = False
        self.run: Run | None = None
        for token in sequence.output:
            self.append(token)

    def append(self, token: int) -> None:
        if len(self.tokens) == self.prompt_len:
            self.tokens = self.tokens[:]
            self.inputs = replace(self.inputs, tokens=self.tokens)
        self.tokens.append(token)

    @property
    def reusable_tokens(self) -> int:
        """How much may come from the cache, which holds no logits: those are needed to score, and to sample."""
        if self.pool is not None:
            return 0 if self.whole else self.pool.first
        return (self.score_from if self.score_from < self.prompt_len else len(self.tokens)) - 1

    @property
    def receives(self) -> bool:
        """On the decode side: it has yet to ask for its prompt's KV."""
        return self.kv_transfer is not None and not self.kv_transfer.asked

    def prefix_limit(self, page_size: int) -> int:
        barrier = self.barrier(page_size)
        return self.reusable_tokens if barrier is None else min(self.reusable_tokens, barrier)

    def barrier(self, page_size: int) -> int | None:
        """On the prefill side: where it must stop until decode has all that it asked for. A state cannot rewind."""
        return self.kv_transfer.end_page * page_size if self.kv_transfer and self.kv_transfer.asked else None


@dataclass(slots=True, eq=False)
class Run:
    """A request with a slot and a lease. Positions: computed <= scheduled <= request.span."""

    request: Request
    slot: int
    lease: Lease
    prefill_end: int  # The tokens known at admission. Beyond them, each step samples the next one's input.
    computed: int  # Confirmed by a finished step.
    scheduled: int  # Handed to a step, finished or not.
    cached: int  # How much of the prompt it did not have to compute.
    draft_computed: int = 0  # A standalone draft model's own cursor.
    sources: list[CopyKind] = field(default_factory=list)  # Where it has yet to look for more of its prefix.
    awaited_image: int | None = None  # The position of the first whose tokens the tower has yet to give it.
    from_host: int = 0
    from_storage: int = 0
    loading: bool = False
    copies: int = 0  # In flight. Like a step, each keeps the lease from being released.
    saved: bool = False  # The tiers have been offered what it computed.
    mapped: int = 0  # The tokens that the worker's copy of the page table covers.
    last_step: int = -1  # The last step that it was put in; -1 before it has joined the worker.
    stopped: bool = False  # It gets no more steps, and is released when its last step and copy have ended.
    failed: bool = False  # Nothing beyond `computed` can be trusted.

    @property
    def unscheduled_prompt(self) -> int:
        return max(self.prefill_end - self.scheduled, 0)

    @property
    def confirmed(self) -> int:
        """After a finish, steps in flight compute tokens that never became part of the request."""
        return min(self.computed, len(self.request.tokens))

    @property
    def decode_end(self) -> int:
        """Where its next decode row ends. It has several tokens if a recurrent state lags behind accepted proposals."""
        return max(len(self.request.tokens), self.scheduled + 1)

    def longest_chunk(self, page_size: int) -> int:
        if self.loading:
            return 0
        end, barrier = self.prefill_end, self.request.barrier(page_size)
        if self.awaited_image is not None:
            end = min(end, self.awaited_image)
        for hold in self.lease.holds.values():
            end = min(end, hold.chunk_end(self.scheduled))
        return max((end if barrier is None else min(end, barrier)) - self.scheduled, 0)


def by_age(run: Run) -> int:
    return run.request.age_rank
