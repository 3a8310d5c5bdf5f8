"""Requests that wait for something other than memory. They hold no pages, and are in nobody's way."""

from collections.abc import Iterator

from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import Failure
from ledgerserve.protocol.messages import BlockReason
from ledgerserve.scheduler.request import Request

GRAMMAR_TIMEOUT_S = 120.0


class BlockedRequests:
    def __init__(self, config: Config) -> None:
        self.count = self.tokens = 0
        peer_s = config.disaggregation_timeout
        slow_grammar = f"The server is busy: the grammar did not compile within {GRAMMAR_TIMEOUT_S:g} s. Try again."
        no_peer = (
            f"No decode server asked for this prompt within --disaggregation-timeout ({peer_s:g} s). Check that "
            "one got the request, with the same `bootstrap_room`."
        )
        self._timeouts: dict[BlockReason, tuple[float, Failure]] = {
            "grammar": (GRAMMAR_TIMEOUT_S, Failure(slow_grammar, 503)),
            "peer": (peer_s, Failure(no_peer)),
        }
        # Ordered sets. All of one reason have the same time, so the first has the earliest deadline.
        self._by_reason: dict[BlockReason, dict[Request, None]] = {reason: {} for reason in self._timeouts}

    def __iter__(self) -> Iterator[Request]:
        return iter({request: None for requests in self._by_reason.values() for request in requests})

    def counts(self) -> dict[BlockReason, int]:
        return {reason: len(requests) for reason, requests in self._by_reason.items() if requests}

    def add(self, request: Request) -> None:
        for reason in request.blocked_on:
            self._by_reason[reason][request] = None
        self.count, self.tokens = self.count + 1, self.tokens + len(request.tokens)

    def lift(self, request: Request, reason: BlockReason) -> None:
        """With its last reason, it leaves."""
        request.blocked_on.remove(reason)
        del self._by_reason[reason][request]
        if not request.blocked_on:
            self.count, self.tokens = self.count - 1, self.tokens - len(request.tokens)

    def first_deadline(self) -> tuple[float, Request, Failure] | None:
        """When, whose, and the error for it."""
        deadlines = []
        for reason, (timeout_s, error) in self._timeouts.items() if self.count else ():
            if request := next(iter(self._by_reason[reason]), None):
                deadlines.append((request.arrived_s + timeout_s, request, error))
        return min(deadlines, key=lambda deadline: deadline[0], default=None)
