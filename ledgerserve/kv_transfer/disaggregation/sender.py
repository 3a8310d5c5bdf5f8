"""A prefill rank's side of KV transfers. All of it runs on the copies' event loop."""

import asyncio
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ledgerserve.kv_transfer.disaggregation.backend import TransferBackend
from ledgerserve.kv_transfer.disaggregation.link import Ask, Decline, End, Link
from ledgerserve.kv_transfer.records import CopyError, Pool, Span, deadline, slices
from ledgerserve.protocol.copies import Copy, CopyDone
from ledgerserve.transport.strangers import Strangers

MAX_STRANGERS = 1024
OUTDATED = "The prefill server has restarted or has new weights since decode looked it up. Send the request again."


class Dropped(NamedTuple):
    """A KV transfer that was asked for cannot be completed."""

    room: int
    ticket: int
    message: str


News = Ask | Decline | Dropped


@dataclass
class _Outgoing:
    links: dict[int, tuple[Link, Ask]] = field(default_factory=dict)  # By receiver.
    linked: asyncio.Event = field(default_factory=asyncio.Event)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # Sends take it in the order of their start.
    drafted: int | None = None
    complete: bool = False
    failure: str | None = None


class Sender:
    """A send's `KvTransfer.room` holds the ticket of its ask."""

    def __init__(self, pools: Sequence[Pool], backend: TransferBackend, timeout_s: float) -> None:
        self.generation, self.numerics = 0, ""
        self.tell: Callable[[News], None] = lambda news: None  # Only the rank that has the scheduler listens.
        self._pools, self._backend, self._timeout_s = pools, backend, timeout_s
        self._open: dict[int, _Outgoing] = {}
        self._strangers = Strangers(MAX_STRANGERS)
        self._too_slow = f"The KV transfer outlasted the prefill server's --disaggregation-timeout ({timeout_s:g} s)."

    async def serve(self, listener: socket.socket, secret: str | None) -> None:
        loop, tasks = asyncio.get_running_loop(), set()
        with listener:
            listener.setblocking(False)
            while True:
                try:
                    connection, _ = await loop.sock_accept(listener)
                except OSError:  # Out of descriptors, until some KV transfer ends.
                    await asyncio.sleep(0.1)
                    continue
                tasks.add(task := loop.create_task(self._greet(Link(connection, "decode server"), secret)))
                task.add_done_callback(tasks.discard)
                await asyncio.sleep(0)  # In a burst, accepting never waits, and nobody would be greeted.

    async def send(self, copy: Copy) -> CopyDone:
        assert copy.kv_transfer is not None
        ticket, failure = (
            copy.kv_transfer.room,
            "The prefill server ended the request before the KV transfer was complete.",
        )
        outgoing = self._open.setdefault(ticket, _Outgoing())
        try:
            async with deadline(self._timeout_s, self._too_slow), outgoing.turn:
                await outgoing.linked.wait()
                return await self._send(copy, outgoing)
        except CopyError as error:
            self.fail(ticket, str(error))
            raise
        except BaseException:
            self.fail(ticket, failure)
            raise

    def fail(self, ticket: int, message: str) -> None:
        """Does nothing to a KV transfer that is over."""
        if (outgoing := self._open.pop(ticket, None)) is not None:
            outgoing.failure = message
            outgoing.linked.set()
            for link, _ in outgoing.links.values():
                link.hang_up(message)

    async def _send(self, copy: Copy, outgoing: _Outgoing) -> CopyDone:
        if outgoing.failure is not None:
            raise CopyError(outgoing.failure)
        links, began_s, moved = [outgoing.links[at] for at in sorted(outgoing.links)], time.perf_counter(), 0
        if any(ask.generation != self.generation for _, ask in links):
            raise CopyError(OUTDATED)
        first = links[0][1]
        lacking = {  # Decode has what lies before its first page.
            group: {depth: id for depth, id in ids.items() if depth > first.first_page}
            for group, ids in copy.units.items()
        }
        for group, ids in replace(copy, units=lacking).ids().items():
            receivers = [(link, ask.spans[group]) for link, ask in links]
            for part in slices(len(ids), first.at_once[group]):
                await self._backend.send(self._pools[group], ids[part], receivers)
            moved += len(ids) * sum(span.size for _, spans in receivers for span in spans)
        if outgoing.drafted in (None, copy.first_page):
            outgoing.drafted = copy.drafted
        if copy.last:
            await self._end(links, End(outgoing.drafted or 0, copy.cached_tokens, self.numerics), outgoing)
        seconds = time.perf_counter() - began_s
        return CopyDone(id=copy.id, kind=copy.kind, pages=len(copy.pages), moved_bytes=moved, seconds=seconds)

    async def _end(self, links: list[tuple[Link, Ask]], end: End, outgoing: _Outgoing) -> None:
        outgoing.complete = True  # First, as the earlier receivers hang up while the later are being told.
        for link, _ in links:
            await link.say(end)
        self._open.pop(links[0][1].ticket, None)

    async def _greet(self, link: Link, secret: str | None) -> None:
        with closing(link), suppress(CopyError, TimeoutError):
            async with self._strangers.greeting():
                await link.authenticate(secret, calling=False)
                first: Ask | Decline = await link.hear(Ask, Decline)
            if isinstance(first, Decline):
                self.tell(first)
            elif refusal := self._refusal(first, link):
                link.hang_up(refusal)
            else:
                await self._attend(link, first)

    def _refusal(self, ask: Ask, link: Link) -> str | None:
        if ask.generation != self.generation:
            return OUTDATED
        twice = ask.ticket in self._open and ask.receiver in self._open[ask.ticket].links
        sound = all(_within(spans, pool.width) for spans, pool in zip(ask.spans, self._pools, strict=True))
        return None if sound and not twice and ask.first_page <= ask.end_page else str(link.broken())

    async def _attend(self, link: Link, ask: Ask) -> None:
        outgoing = self._open.setdefault(ask.ticket, _Outgoing())
        outgoing.links[ask.receiver] = link, ask
        if len(outgoing.links) == ask.receivers:
            outgoing.linked.set()
        if ask.receiver == 0:
            self.tell(ask)
        try:
            async with deadline(self._timeout_s, self._too_slow):
                await link.listen()
            message = "The decode server ended the request, or was lost, during the KV transfer."
        except CopyError as error:
            message = str(error)
        if not outgoing.complete:
            self.fail(ask.ticket, message)
            self.tell(Dropped(ask.room, ask.ticket, outgoing.failure or message))
        async with outgoing.turn:  # No send may be using the socket when it closes.
            pass


def _within(spans: list[Span], width: int) -> bool:
    inside = all(0 <= span.source < span.source + span.size <= width for span in spans)
    return inside and sum(span.size for span in spans) <= width
