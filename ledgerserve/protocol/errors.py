"""The errors that users are meant to see. Each message gives the cause, the numbers and the remedy."""

from collections.abc import Iterable
from typing import NamedTuple

UNEXPECTED = "The server failed on this request. Its log has the details."  # All that a client hears of a bug.


class Failure(NamedTuple):
    """Why an accepted sequence failed, as processes tell each other."""

    message: str
    status: int = 500  # 400 if the request is at fault, 503 if it may succeed later.


class LedgerserveError(Exception):
    """The base of every error that is not a bug."""


class ConfigError(LedgerserveError):
    """A setting, model or file that cannot work. Commands print it without a traceback."""


class RequestError(LedgerserveError):
    """A request that is wrong as it stands; `param` names the field."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


class UnavailableError(LedgerserveError):
    """A sound request that cannot be served now: the queue is full, or the server is stopping or has failed."""

    def __init__(self, message: str, retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


def unknown_model(name: str, served: Iterable[str]) -> RequestError:
    message = f"The model {name[:200]!r} is not served here. This server has {', '.join(map(repr, served))}."
    return RequestError(message, "model", status=404, code="model_not_found")
