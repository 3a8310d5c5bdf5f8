"""Admission: which waiting requests start, and what they are promised."""

from collections.abc import Callable, Iterable, Iterator

from ledgerserve.mem_cache.ledger import Ledger
from ledgerserve.mem_cache.node import Match
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.messages import Wait, WaitReason
from ledgerserve.scheduler.marks import marks
from ledgerserve.scheduler.request import Request, Run
from ledgerserve.scheduler.waiting import WaitingQueue

DECODE_HEADROOM_TOKENS = 64  # It covers the deepest lookahead of a draft too.
# A pass looks past at most this many requests that wait for a prefix, a peer or an adapter slot, to bound its cost.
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

    def __init__(
        self,
        ledger: Ledger,
        promise: Promise,
        prefilling: Iterable[Run],
        awaiting_peer: set[Run],
        chunk_tokens: int,
        *,
        use_cache: bool,
        adapter_patience_s: float = 0.0,
    ) -> None:
        """Nothing waits for the prefix or the turn of a run that is `awaiting_peer`."""
        self._ledger, self._promise, self._chunk_tokens, self._use_cache = ledger, promise, chunk_tokens, use_cache
        self._prefilling = [run for run in prefilling if run not in awaiting_peer]
        self._pages_awaiting_peer = sum(len(run.lease.pages) + run.lease.committed for run in awaiting_peer)
        self._adapter_patience_s, self._drains_adapters = adapter_patience_s, False
        self.wait: Wait | None = None  # Why the first request that it left was left.
        self.refused_price: PoolSizes | None = None  # Of the first that there was no room for.

    def admit(self, queue: WaitingQueue, free_slots: list[int], now_s: float) -> Iterator[Run]:
        """Admits in the queue's order, until one does not fit. Takes their slots out of `free_slots`."""
        ledger = self._ledger
        skipped = 0
        for request in queue.in_order(now_s, lambda request: ledger.tree.resumable(self._match(request)).depth):
            if not free_slots:
                self._note("slots")
                break
            match = self._match(request)
            prefix = ledger.tree.resumable(match)
            cached = prefix.depth * ledger.page_size
            commit, overdue = ledger.pages_for(self._promise(request, cached)), queue.is_overdue(request, now_s)
            if not self._has_adapter_slot(request, now_s):
                self._note("adapter", ledger.adapters.capacity)
            # An overdue request holds up the whole queue, so it does not wait for a disk that may be hanging.
            elif any(
                self._will_extend(run, request, cached) and not (overdue and run.loading) for run in self._prefilling
            ):
                self._note("prefix")
            elif self._has_room(prefix, commit):
                if not self._has_turn(request, len(request.tokens) - cached):
                    break
                yield self._start(request, free_slots.pop(), prefix, commit, match.depth)
                continue
            elif not (peers := self._pages_awaiting_peer) or prefix.depth + commit + peers <= ledger.pool.capacity:
                break  # Steps will make room. If only a peer can, smaller requests need not wait for that too.
            skipped += 1
            if skipped == MAX_SKIPPED or overdue:
                break

    def _start(self, request: Request, slot: int, prefix: Match, commit: int, matched_pages: int) -> Run:
        ledger, cached = self._ledger, prefix.depth * self._ledger.page_size
        marked = ledger.groups and self._use_cache
        depths = marks(request, matched_pages, self._prefilling, ledger.page_size) if marked else []
        lease = ledger.admit(request.id, prefix, commit, depths, request.inputs.adapter)
        run = Run(request, slot, lease, len(request.tokens), computed=cached, scheduled=cached, cached=cached)
        if request.receives:
            self._pages_awaiting_peer += prefix.depth + commit
        else:
            self._prefilling.append(run)
        return run

    def _reusable(self, request: Request) -> int:
        return request.prefix_limit(self._ledger.page_size) if self._use_cache else 0

    def _match(self, request: Request) -> Match:
        return self._ledger.match(request.inputs, self._reusable(request))

    def _will_extend(self, run: Run, request: Request, cached: int) -> bool:
        """Whether `run` is about to give the cache a longer prefix of the request than the `cached` tokens."""
        if request.receives:
            return False  # Its own prefill server has that prefix to give.
        end = cached + self._ledger.page_size
        for hold in run.lease.holds.values():
            end = hold.next_hit(end, run.computed)
        return (
            run.computed < end <= min(run.prefill_end, self._reusable(request))
            and run.request.tokens[cached:end] == request.tokens[cached:end]
            and end <= run.request.inputs.alike_until(request.inputs)
            and run.request.tokens[:cached] == request.tokens[:cached]
        )

    def _has_adapter_slot(self, request: Request, now_s: float) -> bool:
        """Behind a request that has waited long enough for a slot, none may join one that could otherwise come free."""
        adapter, slots = request.inputs.adapter, self._ledger.adapters
        if adapter is None or adapter.digest in slots.pinned:
            return True
        if slots.has_room(adapter):
            return not self._drains_adapters
        self._drains_adapters |= now_s - request.arrived_s >= self._adapter_patience_s
        return False

    def _has_room(self, prefix: Match, commit: int) -> bool:
        """In every pool, before anything is taken from one."""
        shortage = self._ledger.shortage(prefix, commit)
        self.wait = self.wait or shortage
        if shortage and self._ledger.groups and not self.refused_price:
            self.refused_price = self._ledger.prices(prefix, commit)
        return shortage is None

    def _has_turn(self, request: Request, uncached: int) -> bool:
        """Whether it would be computed at once. If not, it waits in the queue, where it ties up no memory.

        With the step already full, that takes being much shorter than the prompts under way: see `share_budget`.
        Text does not wait for the vision tower.
        """
        rivals = (run for run in self._prefilling if request.inputs.images or run.awaited_image is None)
        backlog = [tokens for run in rivals if not run.loading and (tokens := run.unscheduled_prompt)]
        if sum(backlog) < self._chunk_tokens or 2 * uncached <= min(backlog):
            return True
        self._note("compute", sum(backlog))
        return False

    def _note(self, reason: WaitReason, *numbers: int) -> None:
        self.wait = self.wait or Wait(reason, numbers)


def share_budget(wanted: dict[Run, int], budget: int) -> dict[Run, int]:
    """Splits a step's prompt tokens: half in the order of admission, and half to the shortest remainders.

    So a short prompt does not wait out a long one, a long one is never starved, and equal ones run one by one.
    """
    if any(run.request.whole for run in wanted):
        return _whole_prompts(wanted, budget)
    chunks: dict[Run, int] = {}

    def spend(order: Iterable[Run], tokens: int) -> int:
        for run in order:
            if count := min(tokens, wanted[run] - chunks.get(run, 0)):
                chunks[run] = chunks.get(run, 0) + count
                tokens -= count
        return tokens

    unspent = spend(wanted, budget - budget // 2)
    spend(sorted(wanted, key=lambda run: run.unscheduled_prompt), budget // 2 + unspent)
    return chunks


def _whole_prompts(wanted: dict[Run, int], budget: int) -> dict[Run, int]:
    """An encoder's, in the order of admission. The last may go beyond the budget."""
    chunks: dict[Run, int] = {}
    for run, count in wanted.items():
        if budget > 0:
            chunks[run] = count
            budget -= count
    return chunks
