"""What the logs and the traces of one HTTP request share."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from ledgerserve.protocol.errors import LedgerserveError


@dataclass(slots=True)
class HttpContext:
    request_id: str
    headers: Sequence[tuple[bytes, bytes]]
    began_s: float
    failure: LedgerserveError | None = None  # A stream's status does not tell of it.

    def header(self, name: str) -> str | None:
        wanted = name.encode()
        return ",".join(value.decode("latin-1") for key, value in self.headers if key == wanted) or None


# Set for the task that serves an HTTP request, so that no route has to hand it on.
HTTP_CONTEXT: ContextVar[HttpContext | None] = ContextVar("http", default=None)


def note_failure(error: LedgerserveError) -> None:
    if context := HTTP_CONTEXT.get():
        context.failure = error
