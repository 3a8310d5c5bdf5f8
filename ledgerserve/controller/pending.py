"""Where a valid request waits while its model is asleep, is being changed, or has too small a pool for it."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from ledgerserve.config.settings import Config
from ledgerserve.frontend.prepare import Prepared
from ledgerserve.protocol.errors import UnavailableError


@dataclass(eq=False)
class Waiter:
    prompts: Sequence[Prepared]
    longest: int
    since_s: float
    aborted: set[str] = field(default_factory=set)
    error: UnavailableError | None = None
    notified: asyncio.Event = field(default_factory=asyncio.Event)


def longest_of(prompts: Sequence[Prepared]) -> int:
    return max((len(prompt.tokens) + prompt.max_new_tokens for prompt in prompts), default=1)


class PendingQueue:
    """It is bounded like the queue behind it. Whoever changes what `lets_in` says must call `notify`."""

    def __init__(self, config: Config, lets_in: Callable[[int], bool]) -> None:
        """`lets_in` says whether a sequence of so many tokens need not wait."""
        self._config, self._lets_in = config, lets_in
        self.waiters: dict[Waiter, None] = {}  # The oldest first.
        self.inside: Counter[int] = Counter()  # The requests that are open, by their longest sequence.
        self.used_s = time.monotonic()
        self.on_change: Callable[[], None] = lambda: None  # Called when a request comes or goes.
        self._bars = self._sequences = self._tokens = 0

    async def wait(self, prompts: Sequence[Prepared]) -> set[str]:
        """Returns when they may be submitted, at once. Gives the ids of those that were aborted meanwhile."""
        longest = longest_of(prompts)
        if self._is_open(longest):
            return set()
        waiter, rids = Waiter(prompts, longest, time.monotonic()), {prompt.rid for prompt in prompts}
        with self._in_line(waiter):
            try:
                async with asyncio.timeout(self._config.pause_timeout):
                    while not (self._is_open(longest) or (rids and waiter.aborted == rids)):
                        await waiter.notified.wait()
                        waiter.notified.clear()
                        if waiter.error:
                            raise waiter.error
            except TimeoutError:
                waited = f"--pause-timeout ({self._config.pause_timeout:g} s)"
                raise UnavailableError(f"The model got no memory for this request within {waited}.") from None
        return waiter.aborted

    def enter(self, prompts: Sequence[Prepared]) -> None:
        if prompts:  # An empty batch never ends.
            self.inside[longest_of(prompts)] += 1
            self.note_use()

    def leave(self, prompts: Sequence[Prepared]) -> None:
        longest = longest_of(prompts)
        self.inside[longest] -= 1
        if not self.inside[longest]:
            del self.inside[longest]
        self.note_use()

    @contextmanager
    def closed(self) -> Iterator[None]:
        self._bars += 1
        try:
            yield
        finally:
            self._bars -= 1
            self.notify()

    def notify(self) -> None:
        for waiter in self.waiters:
            waiter.notified.set()

    def abort(self, rid: str | None) -> None:
        """None stands for all."""
        for waiter in self.waiters:
            waiter.aborted |= {prompt.rid for prompt in waiter.prompts if rid in (None, prompt.rid)}
        self.notify()

    def reject_all(self, reason: str) -> None:
        for waiter in self.waiters:
            waiter.error = UnavailableError(reason)
        self.waiters, waiters = {}, self.waiters
        for waiter in waiters:
            waiter.notified.set()

    def _is_open(self, tokens: int) -> bool:
        return not self._bars and self._lets_in(tokens)

    def note_use(self) -> None:
        self.used_s = time.monotonic()
        self.on_change()

    @contextmanager
    def _in_line(self, waiter: Waiter) -> Iterator[None]:
        config, sequences = self._config, sum(prompt.request.n for prompt in waiter.prompts)
        tokens = sum(prompt.request.n * len(prompt.tokens) for prompt in waiter.prompts)
        full = self._sequences + sequences > config.max_queued_requests
        if self.waiters and (full or self._tokens + tokens > config.max_queued_tokens):
            raise UnavailableError(
                f"The request queue is full: {self._sequences} requests of {self._tokens} tokens wait for the model's "
                "memory (--max-queued-requests, --max-queued-tokens). Try again shortly."
            )
        self.waiters[waiter] = None
        self._sequences, self._tokens = self._sequences + sequences, self._tokens + tokens
        self.on_change()
        try:
            yield
        finally:
            self.waiters.pop(waiter, None)
            self._sequences, self._tokens = self._sequences - sequences, self._tokens - tokens
            self.on_change()
