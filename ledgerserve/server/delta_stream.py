"""The streamed reply to a generation, in any dialect."""

from collections.abc import AsyncGenerator, Callable
from functools import partial

from starlette.types import Receive, Scope, Send

from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.generation import Delta, GenerationError
from ledgerserve.frontend.stream import Stream
from ledgerserve.server.wire import EventStream, openai_failure
from ledgerserve.transport.http.connection import CONNECTION_KEY, HttpConnection


class DeltaStream(EventStream):
    """It is also its stream's `Outlet`: while the client keeps up, deltas go straight to the connection."""

    def __init__(
        self,
        frontend: Frontend,
        stream: Stream,
        write: Callable[[Delta], bytes],
        *,
        first: bytes = b"",
        last: Callable[[], bytes] = bytes,
        reserve: Callable[[Delta], None] | None = None,
        failure: Callable[[GenerationError], bytes] = openai_failure,
    ) -> None:
        """`write` gives a delta's events, and may run on a thread. `reserve` runs before it, on the event loop."""
        self._frontend, self._stream, self._write, self._reserve = frontend, stream, write, reserve
        super().__init__(self._all_events(first, last), stream.close, failure)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream, request = self._stream, self._stream.prompts[0].request
        if len(stream.choices) == 1 and not request.logprobs and request.score_from is None:  # Those can be large.
            self._connection: HttpConnection = scope[CONNECTION_KEY]
            self._chunked, stream.outlet = scope["http_version"] != "1.0", self
        await super().__call__(scope, receive, send)

    def is_free(self) -> bool:
        return self._connection.takes_events()

    def put(self, delta: Delta) -> None:
        if self._reserve:
            self._reserve(delta)
        if events := self._write(delta):
            self._connection.write_events(events, chunked=self._chunked)

    async def _all_events(self, first: bytes, last: Callable[[], bytes]) -> AsyncGenerator[bytes, None]:
        if first:
            yield first
        async for delta in self._stream:
            if self._reserve:
                self._reserve(delta)
            if events := await self._frontend.run_sized(delta.logprob_count(), partial(self._write, delta)):
                yield events
        if events := last():
            yield events
