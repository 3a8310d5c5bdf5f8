"""The main process's side of `RemoteController`: it makes a worker's calls, and keeps its copy of the statuses true."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import msgpack

from ledgerserve.controller.controller import ModelController
from ledgerserve.protocol.control import AbortSequences, Admin, Receive, SubmitRequest
from ledgerserve.protocol.errors import UNEXPECTED, LedgerserveError
from ledgerserve.protocol.messages import Event
from ledgerserve.protocol.packing import unpack
from ledgerserve.runtime.tokenizer_workers import messages
from ledgerserve.runtime.tokenizer_workers.messages import AdminCall, Refusal, Return, SubmitCall, admin_kinds

logger = logging.getLogger(__name__)

_HEARD_WITHIN_S = 5.0


class StatusPublisher:
    """A change reaches a worker before any later event or reply does."""

    def __init__(self, controllers: Sequence[ModelController]) -> None:
        self.controllers, self.published = controllers, b""
        self.relays: set[Relay] = set()

    def publish(self) -> None:
        if (statuses := msgpack.encode([one.status() for one in self.controllers])) != self.published:
            self.published = statuses
            for relay in self.relays:
                relay.send_statuses()

    async def admin(self, model: int, command: Admin[Any]) -> Any:
        """If it changes a status, it returns once all workers know: its caller's next request may reach any of them."""
        before = self.published
        reply = await self.controllers[model].admin(command)
        self.publish()
        if self.published is not before and (unheard := [one.unheard[-1] for one in self.relays if one.unheard]):
            await asyncio.wait(unheard, timeout=_HEARD_WITHIN_S)
        return reply


class Relay:
    """For one worker, as long as it lives."""

    def __init__(self, publisher: StatusPublisher, send: Callable[[messages.ToWorker], None]) -> None:
        self._publisher, self._controllers, self._send = publisher, publisher.controllers, send
        self._loop = asyncio.get_running_loop()
        self.unheard: deque[asyncio.Future[None]] = deque()  # For each `Statuses` that it has yet to answer.
        self._numbers: dict[tuple[int, int], int] = {}  # By model and the worker's number: the controller's number.
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._unsent: list[messages.Deliveries] = []  # One for each front end, which fills until the next flush.

    def open(self) -> None:
        self._publisher.publish()
        self._publisher.relays.add(self)
        self.send_statuses()

    def close(self) -> None:
        """Aborts the worker's requests."""
        self._publisher.relays.discard(self)
        for waiting in *self._calls.values(), *self.unheard:
            waiting.cancel()
        for (model, _), number in self._numbers.items():
            self._controllers[model].detach(number)

    def send_statuses(self) -> None:
        self.unheard.append(self._loop.create_future())
        self._send(messages.Statuses(self._publisher.published))

    def hear(self, message: messages.ToController) -> None:
        match message:
            case SubmitCall() | AdminCall():
                self._calls[message.ticket] = self._loop.create_task(self._answer(message))
            case messages.Record():
                self._controllers[message.model].record(message.observation)
            case messages.Abort():
                self._renumber(message.model, message.command)
                self._controllers[message.model].abort(message.command)
            case messages.Heard():
                self.unheard.popleft().set_result(None)
            case messages.Cancel() if message.ticket in self._calls:
                self._calls.pop(message.ticket).cancel()

    def flush(self) -> None:
        self._publisher.publish()
        for deliveries in self._unsent:
            if deliveries.events:
                self._send(deliveries)
                deliveries.events.clear()

    async def _answer(self, call: SubmitCall | AdminCall) -> None:
        try:
            reply = Return(call.ticket, msgpack.encode(await self._make(call)))
        except LedgerserveError as error:
            reply = Return(call.ticket, b"", Refusal.of(error))
        except Exception:
            logger.exception("The controller failed on a tokenizer worker's call.")
            reply = Return(call.ticket, b"", Refusal(UNEXPECTED))
        self._calls.pop(call.ticket, None)
        self.flush()
        self._send(reply)

    async def _make(self, call: SubmitCall | AdminCall) -> Any:
        if isinstance(call, AdminCall):
            command, call.command = msgpack.decode(call.command, type=admin_kinds()[call.kind][0]), b""
            try:
                return await self._publisher.admin(call.model, command)
            except asyncio.CancelledError:
                if self not in self._publisher.relays:  # Its line in the admin log is the worker's to write.
                    logger.warning("A tokenizer worker ended during %s, which may still take effect.", call.kind)
                raise
        unpack(call.request.sequences)
        self._renumber(call.model, call.request)
        return await self._controllers[call.model].submit(call.request)

    def _renumber(self, model: int, message: SubmitRequest | AbortSequences) -> None:
        if (own := (model, message.frontend)) not in self._numbers:
            self._numbers[own] = self._controllers[model].attach(self._receiver(*own))
        message.frontend = self._numbers[own]

    def _receiver(self, model: int, frontend: int) -> Receive:
        def receive(key: int, index: int, event: Event) -> None:
            if not events:
                self._loop.call_soon(self.flush)
            events.append((key, index, event))

        events: list[tuple[int, int, Event]] = []
        self._unsent.append(messages.Deliveries(model, frontend, events))
        return receive
