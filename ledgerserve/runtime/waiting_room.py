"""A prefill server's mailbox, which holds each sequence until decode has committed its memory and asks for it.

Were it admitted first, each side could hold pages for a sequence that the other has no room for.
"""

import queue
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.disaggregation.link import Ask, Decline
from ledgerserve.kv_transfer.disaggregation.sender import Dropped, News
from ledgerserve.kv_transfer.records import prefix_keys
from ledgerserve.protocol.copies import KvTransfer
from ledgerserve.protocol.messages import Abort, Command, Finished, Pause, Report, Submit
from ledgerserve.scheduler.loop import Mailbox

MAX_REMEMBERED = 2**16
_IN_USE = "Another request is using this `bootstrap_room`. Give each its own."
_OTHER_PROMPT = (
    "The prefill and the decode server have different prompts for this `bootstrap_room`. Give each request its own "
    "room, and both servers the same tokenizer and chat template."
)


class _Waiting(NamedTuple):
    submit: Submit
    until_s: float


class _Ended(NamedTuple):
    message: str
    until_s: float


class WaitingRoom:
    """`hang_up` ends the hand-off of a ticket, unless it is over. `wake_in` has `inner.drain` return by then."""

    def __init__(
        self,
        config: Config,
        inner: Mailbox,
        clock: Callable[[], float],
        hang_up: Callable[[int, str], None],
        wake_in: Callable[[float], None],
    ) -> None:
        self._config, self._inner, self._clock, self._hang_up, self._wake_in = config, inner, clock, hang_up, wake_in
        self._news: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._waiting: dict[int, _Waiting] = {}  # These three are by room, the oldest first.
        self._asks: dict[int, Ask] = {}
        self._ended: dict[int, _Ended] = {}  # One half has ended, and the other has yet to come.
        self._rooms: dict[int, int] = {}  # By sequence, of those that wait.
        self._admitted: dict[int, Ask] = {}  # By sequence.
        self._alarm_s = self._now_s = 0.0
        self._unmet = 0

    def tell(self, news: News) -> None:
        """From any thread."""
        self._news.put(news)
        self._wake_in(0)

    def drain(self, *, block: bool) -> list[Command]:
        arrived, commands, waited = self._inner.drain(block=block), [], len(self._waiting)
        self._now_s = self._clock()
        for command in arrived:
            commands += self._apply(command)
        while not self._news.empty():
            commands += self._hear(self._news.get())
        if self._waiting:
            commands += self._expire()
        if not commands and len(self._waiting) != waited:
            commands.append(Abort(-1))  # No sequence has this id, but any command is answered with a report.
        return commands

    def send(self, report: Report) -> None:
        for event in report.events:
            if isinstance(event, Finished) and (ask := self._admitted.pop(event.id, None)):
                self._hang_up(ask.ticket, f"The prefill server ended the request. {event.message}".strip())
        report.awaiting_peer, report.unmet_handoffs, self._unmet = len(self._waiting), self._unmet, 0
        report.stats.waiting += len(self._waiting)
        if self._waiting and report.stats.waiting_for is None:
            report.stats.waiting_for = "decode: it has not yet asked for these prompts"
        self._inner.send(report)

    def _apply(self, command: Command) -> list[Command]:
        if isinstance(command, Submit) and command.sequence.kv_transfer is not None:
            return self._arrive(command, command.sequence.kv_transfer.room)
        if isinstance(command, Abort) and command.id in self._rooms:
            return [self._give_up(self._rooms[command.id]), command]
        if isinstance(command, Pause) and command.mode == "abort":
            return [*map(self._give_up, list(self._waiting)), command]
        return [command]

    def _arrive(self, submit: Submit, room: int) -> list[Command]:
        if room in self._waiting:
            return self._fail(submit, _IN_USE)
        if (ask := self._asks.pop(room, None)) is not None:
            return self._admit(submit, ask)
        if (message := self._recall(room)) is not None:
            return self._fail(submit, message)
        self._waiting[room] = _Waiting(submit, self._now_s + self._config.disaggregation_timeout)
        self._rooms[submit.id] = room
        return []

    def _hear(self, news: News) -> list[Command]:
        room = news.room
        match news:
            case Ask() if room in self._waiting:
                return self._admit(self._leave(room), news)
            case Ask():
                if (message := _IN_USE if room in self._asks else self._recall(room)) is None:
                    self._asks[room] = news
                else:
                    self._hang_up(news.ticket, message)
            case Decline() if room in self._waiting:
                return self._fail(self._leave(room), news.message)
            case Decline() if room in self._asks:
                self._hang_up(self._asks.pop(room).ticket, news.message)
            case Decline():
                self._remember(room, news.message)
            case Dropped() if room in self._asks and self._asks[room].ticket == news.ticket:
                del self._asks[room]
                self._remember(room, news.message)
            case Dropped():
                return [Abort(id, news.message) for id, ask in self._admitted.items() if ask.ticket == news.ticket]
        return []

    def _admit(self, submit: Submit, ask: Ask) -> list[Command]:
        sequence, size = submit.sequence, self._config.page_size
        end = ask.end_page * size
        if (
            end >= len(sequence.tokens)
            or prefix_keys(b"", sequence.cache_salt, sequence.tokens[:end], size)[-1] != ask.prefix
        ):
            self._hang_up(ask.ticket, _OTHER_PROMPT)
            return self._fail(submit, _OTHER_PROMPT)
        self._admitted[submit.id] = ask
        kv_transfer = KvTransfer(room=ask.ticket, asked=True, first_page=ask.first_page, end_page=ask.end_page)
        return [Submit(submit.id, replace(sequence, kv_transfer=kv_transfer))]

    def _expire(self) -> list[Command]:
        commands: list[Command] = []
        while self._waiting:
            room, (_, until_s) = next(iter(self._waiting.items()))
            if until_s > self._now_s:
                if self._alarm_s <= self._now_s:
                    self._alarm_s = until_s
                    self._wake_in(until_s - self._now_s)
                break
            message = (
                f"No decode server asked for this prompt within --disaggregation-timeout "
                f"({self._config.disaggregation_timeout:g} s). Check that one got the request, with the same "
                "`bootstrap_room`."
            )
            self._remember(room, message)
            commands += self._fail(self._leave(room), message)
        return commands

    def _give_up(self, room: int) -> Submit:
        """It goes to the scheduler just before what aborts it, and so ends as any other sequence does."""
        self._remember(room, "The prefill server ended the request before decode asked for it.")
        return _alone(self._leave(room))

    def _fail(self, submit: Submit, message: str) -> list[Command]:
        self._unmet += 1
        return [_alone(submit), Abort(submit.id, message)]

    def _leave(self, room: int) -> Submit:
        submit = self._waiting.pop(room).submit
        del self._rooms[submit.id]
        return submit

    def _remember(self, room: int, message: str) -> None:
        if len(self._ended) == MAX_REMEMBERED:
            del self._ended[next(iter(self._ended))]
        self._ended[room] = _Ended(message[:1000], self._now_s + self._config.disaggregation_timeout)

    def _recall(self, room: int) -> str | None:
        ended = self._ended.pop(room, None)
        return ended.message if ended is not None and ended.until_s > self._now_s else None


def _alone(submit: Submit) -> Submit:
    return Submit(submit.id, replace(submit.sequence, kv_transfer=None))
