"""Admission: which waiting requests start, and what they are promised."""

from collections.abc import Callable, Iterable

from ledgerserve.mem_cache.ledger import Ledger
from ledgerserve.mem_cache.radix_tree import Match
from ledgerserve.scheduler.request import Request, Run
from ledgerserve.scheduler.waiting import WaitingQueue

DECODE_HEADROOM_TOKENS = 64
# A pass looks past at most this many requests that wait for a shared prefix, so that its cost is bounded.
MAX_SKIPPED = 32

# The tokens to commit for a request, beyond the given number that the cache has.
Promise = Callable[[Request, int], int]


def promise_prompt(request: Request, cached_tokens: int, headroom_tokens: int = DECODE_HEADROOM_TOKENS) -> int:
    """The whole prompt, never just a chunk: two prompts that had each begun could otherwise block each other."""
    return min(len(request.tokens) + headroom_tokens, request.span) - cached_tokens


def promise_everything(request: Request, cached_tokens: int) -> int:
    return request.span - cached_tokens


PROMISES: dict[str, Promise] = {"ledger": promise_prompt, "strict": promise_everything}


class PrefillAdder:
    """Made for one pass. It asks the ledger each time, and so has no figure of its own that could go stale."""

    def __init__(self, ledger: Ledger, promise: Promise, prefilling: Iterable[Run], chunk_tokens: int) -> None:
        self._ledger, self._promise, self._chunk_tokens = ledger, promise, chunk_tokens
        self._prefilling = list(prefilling)
        self.waiting_for: str | None = None  # Why the first request that it left was left.

    def admit(self, queue: WaitingQueue, free_slots: list[int], now_s: float, *, use_cache: bool) -> list[Run]:
        """Admits in the queue's order, until one does not fit. Takes their slots out of `free_slots`."""
        ledger = self._ledger

        def reusable(request: Request) -> int:
            return request.reusable_tokens if use_cache else 0

        def match(request: Request) -> Match:
            return ledger.match(request.tokens, request.salt, reusable(request))

        admitted: list[Run] = []
        skipped = 0
        for request in queue.in_order(now_s, lambda request: match(request).depth):
            if not free_slots:
                self._note("slots: --max-running-requests are running")
                break
            prefix = match(request)
            cached = prefix.depth * ledger.page_size
            if cached + ledger.page_size <= reusable(request) and self._is_being_computed(request, cached):
                self._note("prefix: a running request is computing the next request's prefix")
                skipped += 1
                if skipped == MAX_SKIPPED or queue.is_overdue(request, now_s):
                    break
                continue
            commit = ledger.pages_for(self._promise(request, cached))
            if not self._has_room(prefix, commit) or not self._has_turn(len(request.tokens) - cached):
                break
            lease = ledger.admit(request.id, request.salt, prefix, commit)
            run = Run(request, free_slots.pop(), lease, len(request.tokens), computed=cached, scheduled=cached)
            self._prefilling.append(run)
            admitted.append(run)
        return admitted

    def _is_being_computed(self, request: Request, cached: int) -> bool:
        """Whether the page after the `cached` tokens will enter the cache without this request's help."""
        end = cached + self._ledger.page_size
        page = request.tokens[cached:end]
        return any(
            run.computed < end <= run.prefill_end
            and run.request.tokens[cached:end] == page
            and run.request.salt == request.salt
            and run.request.tokens[:cached] == request.tokens[:cached]
            for run in self._prefilling
        )

    def _has_room(self, prefix: Match, commit: int) -> bool:
        price, available = self._ledger.price(prefix, commit), self._ledger.available
        if price > available:
            size = self._ledger.page_size
            self._note(f"kv: the next request needs {price * size} tokens, {available * size} are available")
        return price <= available

    def _has_turn(self, uncached: int) -> bool:
        """Whether it would be computed at once. If not, it waits in the queue, where it ties up no memory.

        With the step already full, that takes being much shorter than the prompts under way: see `share_budget`.
        """
        backlog = [tokens for run in self._prefilling if (tokens := run.unscheduled_prompt)]
        if sum(backlog) < self._chunk_tokens or 2 * uncached <= min(backlog):
            return True
        self._note(f"compute: {sum(backlog)} prompt tokens are ahead of the next request")
        return False

    def _note(self, reason: str) -> None:
        self.waiting_for = self.waiting_for or reason


def share_budget(prefilling: list[Run], budget: int) -> dict[Run, int]:
    """Splits a step's prompt tokens: half in the order of admission, and half to the shortest remainders.

    So a short prompt does not wait out a long one, a long one is never starved, and equal ones run one by one.
    """
    chunks: dict[Run, int] = {}

    def spend(order: list[Run], tokens: int) -> int:
        for run in order:
            if count := min(tokens, run.unscheduled_prompt - chunks.get(run, 0)):
                chunks[run] = chunks.get(run, 0) + count
                tokens -= count
        return tokens

    unspent = spend(prefilling, budget - budget // 2)
    spend(sorted(prefilling, key=lambda run: run.unscheduled_prompt), budget // 2 + unspent)
    return chunks
