"""What all the connections of one port may hold together, and which give way when that is used up."""

from typing import Protocol

from ledgerserve.protocol.errors import LedgerserveError, UnavailableError

SMALL_HEAD_BYTES = 4 * 2**10  # A connection may always hold this much.
MAX_LARGE_HEADS_BYTES = 32 * 2**20  # What all may hold beyond that.
SPARE = 64  # Requests that are being answered leave this many places to new connections and health checks.
_HEALTH_PATHS = (b"/health", b"/ready", b"/ping", b"/metrics")  # These answer at once.
_NO_ROOM = f"Open connections already hold {MAX_LARGE_HEADS_BYTES // 2**20} MiB of large headers. Try again shortly."


class Connection(Protocol):
    @property
    def can_shed(self) -> bool:
        """Whether a refusal would free any of its memory."""

    def refuse(self, error: LedgerserveError) -> None: ...

    def abort(self) -> None: ...


class Capacity:
    """The oldest give way, so whoever fills the port with idle connections does not lock out the next client."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._open: set[Connection] = set()
        self._waiting: dict[Connection, None] = {}  # For their clients to send or to read. The longest wait is first.
        self._large: dict[Connection, int] = {}
        self._large_bytes = 0

    def add(self, connection: Connection) -> None:
        self._open.add(connection)
        self.note_wait(connection, waits=True)
        if len(self._open) > self._most:
            self.remove(oldest := next(iter(self._waiting)))
            oldest.abort()

    def remove(self, connection: Connection) -> None:
        self.note_wait(connection, waits=False)
        self.note_held(connection, 0)
        self._open.discard(connection)

    def note_wait(self, connection: Connection, *, waits: bool) -> None:
        """A wait for its client begins anew, or ends."""
        self._waiting.pop(connection, None)
        if waits and connection in self._open:
            self._waiting[connection] = None

    def note_held(self, connection: Connection, size: int) -> None:
        excess = max(size - SMALL_HEAD_BYTES, 0) if connection in self._open else 0
        self._large_bytes += excess - self._large.get(connection, 0)
        if excess:
            self._large[connection] = excess
        else:
            self._large.pop(connection, None)

    def make_room(self) -> None:
        while self._large_bytes > MAX_LARGE_HEADS_BYTES:
            if (oldest := next((one for one in self._large if one.can_shed), None)) is None:
                return
            oldest.refuse(UnavailableError(_NO_ROOM))

    def check_room(self, url: bytes, head_bytes: int) -> None:
        """For a request whose headers are complete."""
        if head_bytes > SMALL_HEAD_BYTES and self._large_bytes > MAX_LARGE_HEADS_BYTES:
            raise UnavailableError(_NO_ROOM)
        busy = len(self._open) - len(self._waiting)
        if busy >= self._most - min(SPARE, self._most // 4) and url.partition(b"?")[0] not in _HEALTH_PATHS:
            raise UnavailableError(f"{busy} connections are being served, the most that fit. Try again shortly.")
