"""The controllers, as a tokenizer worker's front ends reach them."""

import asyncio
import itertools
from collections.abc import Callable
from typing import TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from ledgerserve.protocol.control import AbortSequences, Admin, ModelStatus, Observation, Receive, SubmitRequest
from ledgerserve.protocol.packing import pack
from ledgerserve.runtime.tokenizer_workers import messages
from ledgerserve.runtime.tokenizer_workers.messages import Deliveries, Return, Statuses, admin_kinds

R = TypeVar("R")

_MOST_SERIALS = 2**32
_RANKS: msgpack.Decoder[list[int] | None] = msgpack.Decoder(list[int] | None)
_STATUSES = msgpack.Decoder(list[ModelStatus])


class MainProcess:
    """What the controllers of all models have in common."""

    def __init__(self, send: Callable[[messages.ToController], object]) -> None:
        self.send, self.tickets = send, itertools.count()
        self.statuses: list[ModelStatus] = []
        self.receivers: dict[int, dict[int, Receive]] = {}  # By model, and by the number of its front end.
        self._calls: dict[int, asyncio.Future[Return]] = {}

    async def call(self, call: messages.SubmitCall | messages.AdminCall) -> bytes:
        self.send(call)
        self._calls[call.ticket] = waiting = asyncio.get_running_loop().create_future()
        try:
            reply: Return = await waiting
        except asyncio.CancelledError:
            self.send(messages.Cancel(call.ticket))
            raise
        finally:
            del self._calls[call.ticket]
        if reply.refusal:
            raise reply.refusal.error()
        return reply.value

    def hear(self, message: Deliveries | Return | Statuses) -> None:
        if isinstance(message, Deliveries):
            asyncio.get_running_loop().call_soon(self._deliver, message)  # After a caller whose `Return` came first.
        elif isinstance(message, Statuses):
            self.statuses = _STATUSES.decode(message.statuses)
            self.send(messages.Heard())
        elif (waiting := self._calls.get(message.ticket)) and not waiting.done():
            waiting.set_result(message)

    def _deliver(self, message: Deliveries) -> None:
        receive = self.receivers[message.model][message.frontend]
        for key, index, event in message.events:
            receive(key, index, event)


class RemoteController:
    """A `Controller` in the main process."""

    def __init__(self, main: MainProcess, model: int, serial: int) -> None:
        self._main, self._model, self._serial = main, model, serial

    def attach(self, receive: Receive) -> int:
        """No front end of another process has the same number, which names its log file and seeds its seeds."""
        receivers = self._main.receivers.setdefault(self._model, {})
        receivers[number := self._serial + _MOST_SERIALS * len(receivers)] = receive
        return number

    async def submit(self, request: SubmitRequest) -> list[int] | None:
        packed = replace(request, sequences=list(pack(request.sequences)))
        try:
            ranks = await self._main.call(messages.SubmitCall(next(self._main.tickets), self._model, packed))
        except asyncio.CancelledError:  # It may have been accepted already.
            self.abort(AbortSequences(request.frontend, request.key, list(range(len(request.sequences)))))
            raise
        return _RANKS.decode(ranks)

    def abort(self, command: AbortSequences) -> None:
        self._main.send(messages.Abort(self._model, command))

    async def admin(self, command: Admin[R]) -> R:
        kind, ticket = type(command).__name__, next(self._main.tickets)
        raw = await self._main.call(messages.AdminCall(ticket, self._model, kind, msgpack.encode(command)))
        reply: R = msgpack.decode(raw, type=admin_kinds()[kind][1])
        return reply

    def record(self, observation: Observation) -> None:
        self._main.send(messages.Record(self._model, observation))

    def status(self) -> ModelStatus:
        return self._main.statuses[self._model]
