"""On a prefill server, matches each sequence to decode's ask for it, by `bootstrap_room`.

A sequence is blocked until decode has committed its memory and asked. Were it admitted first, each side could hold
pages for a sequence that the other has no room for.
"""

import asyncio
from collections.abc import Callable

from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.disaggregation.link import Ask, Decline
from ledgerserve.kv_transfer.disaggregation.sender import Dropped, News
from ledgerserve.kv_transfer.records import prefix_keys
from ledgerserve.protocol.copies import KvTransfer
from ledgerserve.protocol.messages import Abort, Command, Finished, Submit, Unblock

MAX_REMEMBERED = 2**16
_IN_USE = "Another request is using this `bootstrap_room`. Give each its own."
_ENDED_FIRST = "The prefill server ended the request before decode asked for it."
_OTHER_PROMPT = (
    "The prefill and the decode server have different prompts for this `bootstrap_room`. Give each request its own "
    "room, and both servers the same tokenizer, chat template, image settings and adapters."
)


class Rooms:
    """The `Unblocker` for "peer". It lives on `loop`. `hang_up` ends the transfer of a ticket, unless that is over."""

    def __init__(
        self,
        config: Config,
        loop: asyncio.AbstractEventLoop,
        post: Callable[[Command], None],
        hang_up: Callable[[int, str], None],
    ) -> None:
        self._config, self._loop, self._post, self._hang_up = config, loop, post, hang_up
        self._waiting: dict[int, Submit] = {}  # These three are by room.
        self._asks: dict[int, Ask] = {}
        self._ended: dict[int, tuple[str, float]] = {}  # Why one half ended, kept for a while for the other.
        self._rooms: dict[int, int] = {}  # By sequence, of those that wait.
        self._tickets: dict[int, int] = {}  # By sequence, of those that were asked for.

    def begin(self, submit: Submit) -> bool:
        if (transfer := submit.sequence.kv_transfer) is not None:
            self._loop.call_soon_threadsafe(self._arrive, submit, transfer.room)
        return transfer is not None

    def end(self, event: Finished) -> None:
        self._loop.call_soon_threadsafe(self._end, event)

    def hear(self, news: News) -> None:
        room = news.room
        match news:
            case Ask() if room in self._waiting:
                self._unblock(self._leave(room), news)
            case Ask():
                if (message := _IN_USE if room in self._asks else self._recall(room)) is None:
                    self._asks[room] = news
                else:
                    self._hang_up(news.ticket, message)
            case Decline() if room in self._waiting:
                self._post(Abort(self._leave(room).id, news.message))
            case Decline() if room in self._asks:
                self._hang_up(self._asks.pop(room).ticket, news.message)
            case Decline():
                self._remember(room, news.message)
            case Dropped() if room in self._asks and self._asks[room].ticket == news.ticket:
                del self._asks[room]
                self._remember(room, news.message)
            case Dropped():
                for id in (id for id, ticket in self._tickets.items() if ticket == news.ticket):
                    self._post(Abort(id, news.message))

    def _arrive(self, submit: Submit, room: int) -> None:
        if (ask := self._asks.pop(room, None)) is not None:
            self._unblock(submit, ask)
        elif (message := _IN_USE if room in self._waiting else self._recall(room)) is not None:
            self._post(Abort(submit.id, message))
        else:
            self._waiting[room], self._rooms[submit.id] = submit, room

    def _end(self, event: Finished) -> None:
        if (ticket := self._tickets.pop(event.id, None)) is not None:
            self._hang_up(ticket, f"The prefill server ended the request. {event.message}".strip())
        elif (room := self._rooms.get(event.id)) is not None:
            self._leave(room)
            self._remember(room, event.message or _ENDED_FIRST)

    def _unblock(self, submit: Submit, ask: Ask) -> None:
        inputs, size = submit.sequence.inputs, self._config.page_size
        end = ask.end_page * size
        if end >= len(inputs.tokens) or prefix_keys(b"", inputs.prefix(end), size)[-1] != ask.prefix:
            self._hang_up(ask.ticket, _OTHER_PROMPT)
            self._post(Abort(submit.id, _OTHER_PROMPT))
            return
        self._tickets[submit.id] = ask.ticket
        asked = KvTransfer(room=ask.ticket, asked=True, first_page=ask.first_page, end_page=ask.end_page)
        self._post(Unblock(submit.id, "peer", asked))

    def _leave(self, room: int) -> Submit:
        submit = self._waiting.pop(room)
        del self._rooms[submit.id]
        return submit

    def _remember(self, room: int, message: str) -> None:
        if len(self._ended) == MAX_REMEMBERED:
            del self._ended[next(iter(self._ended))]
        self._ended[room] = message[:1000], self._loop.time() + self._config.disaggregation_timeout

    def _recall(self, room: int) -> str | None:
        message, until_s = self._ended.pop(room, (None, 0.0))
        return message if until_s > self._loop.time() else None
