"""What the main process and a tokenizer worker say to each other. Models are numbered as they were loaded."""

from functools import cache
from typing import Any, Self, get_args

from msgspec import Struct

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.frontend.prepare import SamplingDefaults
from ledgerserve.frontend.tokenizer import TokenizerExport
from ledgerserve.protocol.control import AbortSequences, Admin, Observation, SubmitRequest
from ledgerserve.protocol.errors import LedgerserveError, RequestError, UnavailableError
from ledgerserve.protocol.messages import Event


class _Message(Struct, tag=True, array_like=True, gc=False):
    pass


class LoadedModel(Struct):
    """As the main process read it. The files may have changed by the time that a worker is replaced."""

    config: Config
    spec: ModelSpec
    sampling_defaults: SamplingDefaults
    tokenizer: TokenizerExport


class Start(_Message):
    number: int  # From 0. A replacement has that of the worker before it,
    serial: int  # and a new one of these.
    models: list[LoadedModel]


class Statuses(_Message):
    """Answered with `Heard`, so it is a ping too. The first comes before `Start`."""

    statuses: bytes  # A `ModelStatus` for each model.


class Deliveries(_Message):
    model: int
    frontend: int
    events: list[tuple[int, int, Event]]  # What a `Receive` takes.


class Refusal(Struct, omit_defaults=True):
    """A `LedgerserveError` on its way."""

    message: str
    request: tuple[str | None, int, str | None] | None = None  # A RequestError's param, status and code.
    is_unavailable: bool = False
    retry_after_s: int | None = None

    @classmethod
    def of(cls, error: LedgerserveError) -> Self:
        if isinstance(error, UnavailableError):
            return cls(str(error), None, True, error.retry_after_s)
        return cls(str(error), (error.param, error.status, error.code) if isinstance(error, RequestError) else None)

    def error(self) -> LedgerserveError:
        if self.request:
            return RequestError(self.message, self.request[0], status=self.request[1], code=self.request[2])
        if self.is_unavailable:
            return UnavailableError(self.message, self.retry_after_s)
        return LedgerserveError(self.message)


class Return(_Message):
    ticket: int
    value: bytes
    refusal: Refusal | None = None


class CountReplies(_Message):
    """Asks for `OpenReplies` until those that are open now have been read to their ends."""


class Stop(_Message):
    pass


class Serving(_Message):
    pass


class Heard(_Message):
    pass


class SubmitCall(_Message):
    """This and the next get a `Return`, unless they are cancelled."""

    ticket: int
    model: int
    request: SubmitRequest  # With its sequences packed.


class AdminCall(_Message):
    ticket: int
    model: int
    kind: str  # The name of the command's class.
    command: bytes


class Cancel(_Message):
    ticket: int


class Abort(_Message):
    model: int
    command: AbortSequences


class Record(_Message):
    model: int
    observation: Observation


class OpenReplies(_Message):
    count: int


ToController = SubmitCall | AdminCall | Cancel | Abort | Record | Heard
ToMain = ToController | Serving | OpenReplies
ToWorker = Start | Statuses | Deliveries | Return | CountReplies | Stop


@cache
def admin_kinds() -> dict[str, tuple[Any, Any]]:
    """By name: each admin command's class, and the type of its reply."""
    kinds: list[Any] = Admin.__subclasses__()
    return {kind.__name__: (kind, get_args(kind.__orig_bases__[0])[0]) for kind in kinds}
