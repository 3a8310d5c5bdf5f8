"""Bounds the memory that all open requests hold outside the pools. Only the event loop may use any of it."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from ledgerserve.frontend import limits
from ledgerserve.protocol.errors import UnavailableError

logger = logging.getLogger(__name__)


class Connection(Protocol):
    def stalled_s(self) -> float:
        """How long its client has taken no byte."""

    def abort(self) -> None: ...


class Quota:
    """A number of bytes for one purpose. Requests that hold little have as many again, which large ones cannot take."""

    def __init__(self, what: str, flag: str, most: float, small: int) -> None:
        self.what, self.flag, self.most, self.small = what, flag, most, small
        self.held = self.held_by_small = 0

    def totals(self) -> tuple[int, int]:
        """What all the server's requests hold, and what its small ones do."""
        return self.held, self.held_by_small

    def has_room(self, own: int, more: int) -> bool:
        held, held_by_small = self.totals()
        if own + more <= self.small:
            return held_by_small + more <= self.most
        # One request may exceed the quota, within its own limits. Refusing it would invite retries for ever.
        return held - own + min(own + more, self.most / 2) <= self.most

    def change(self, old: int, new: int) -> None:
        self.held += new - old
        self.held_by_small += new * (new <= self.small) - old * (old <= self.small)

    def refusal(self) -> UnavailableError:
        return UnavailableError(
            f"Open requests already hold {int(self.most) // 2**20} MiB of {self.what}, the most that "
            f"{self.flag} allows. Try again shortly."
        )


MakeQuota = Callable[[str, str, float, int], Quota]


class Quotas:
    """A server's. They are apart so that unread output, for one, cannot keep new requests out."""

    def __init__(
        self, queue_tokens: float, pool_tokens: float, image_bytes: float = math.inf, make: MakeQuota = Quota
    ) -> None:
        bodies = limits.BODY_QUOTA_BYTES + limits.BODY_BYTES_PER_TOKEN * (queue_tokens + pool_tokens)
        output = limits.OUTPUT_QUOTA_BYTES + limits.OUTPUT_BYTES_PER_TOKEN * pool_tokens
        self.bodies = make("bodies", "--max-queued-tokens", bodies, limits.SMALL_BODY_BYTES)
        self.input = make("decoded input", "--max-queued-tokens", 2 * bodies, limits.SMALL_SHARE_BYTES)
        self.output = make("output", "--max-total-tokens", output, limits.SMALL_SHARE_BYTES)
        self.images = make("images", "--max-queued-image-bytes", image_bytes, limits.SMALL_SHARE_BYTES)
        self.blocked: dict[Account, float] = {}  # Whose writes wait for their clients, and since when. Longest first.


class Share:
    """What one request holds of one quota."""

    def __init__(self, account: "Account", quota: Quota) -> None:
        self._account, self._quota, self.held = account, quota, 0
        self._credit = 0  # What a large share may grow by unchecked, so that its first tokens do not undo its work.

    def reserve(self, size: int) -> None:
        """Before allocating. Raises UnavailableError if there is no room, even without the clients that do not read."""
        quota = self._quota
        if self.held > quota.small and size <= self._credit:
            self._credit -= size
        else:
            self._make_room(size)
            self._credit = quota.small
        self.add(size)

    def _make_room(self, size: int) -> None:
        quota = self._quota
        while size and self._account.is_open and not quota.has_room(self.held, size):
            if not self._account.drop_stalled_holder(quota):
                raise quota.refusal()

    def add(self, size: int) -> None:
        """Counts what may not be refused. A negative size gives bytes back."""
        if self._account.is_open:
            self._quota.change(self.held, self.held + size)
            self.held += size

    @contextmanager
    def reserved(self, size: int) -> Iterator[None]:
        self.reserve(size)
        try:
            yield
        finally:
            self.add(-size)


class Account:
    """All that one request holds."""

    def __init__(self, quotas: Quotas, connection: Connection | None = None) -> None:
        self._quotas, self._connection, self.is_open = quotas, connection, True
        self._shares = {
            quota: Share(self, quota) for quota in (quotas.bodies, quotas.input, quotas.output, quotas.images)
        }
        self.body, self.input, self.output, self.images = self._shares.values()

    @property
    def is_blocked(self) -> bool:
        return self in self._quotas.blocked

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Others run within it only if the connection's buffers are full."""
        self._quotas.blocked[self] = time.monotonic()
        try:
            yield
        finally:
            self._quotas.blocked.pop(self, None)

    def drop_stalled_holder(self, quota: Quota) -> bool:
        """Makes room at the cost of a client that has stopped reading. False if there is none."""
        stalled_before = time.monotonic() - limits.STALLED_AFTER_S
        for other, since in self._quotas.blocked.items():
            if since > stalled_before:
                break
            connection, held = other._connection, other._shares[quota].held
            if other is not self and held and connection and connection.stalled_s() >= limits.STALLED_AFTER_S:
                logger.warning(
                    "Disconnected a client that had stopped reading. It held %d bytes of %s.", held, quota.what
                )
                other.close()
                connection.abort()
                return True
        return False

    def close(self) -> None:
        """Gives everything back. Output that arrives later is not kept, and so not counted."""
        for share in self._shares.values():
            share.add(-share.held)
        self._quotas.blocked.pop(self, None)
        self.is_open = False


# Set for the task that serves an HTTP request, so that no route has to hand it on.
CURRENT_ACCOUNT: ContextVar[Account] = ContextVar("account")


def current_account() -> Account:
    """Outside a server, as for `Engine`, it has no bound."""
    return CURRENT_ACCOUNT.get(None) or Account(Quotas(math.inf, math.inf))
