"""One reply as a row of blocks, each of reasoning, of text or one call: how Responses and Messages both show it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ledgerserve.frontend.chat.chat import ChatReply
from ledgerserve.frontend.generation import Delta, GenerationError
from ledgerserve.frontend.parsing.reply import Arguments, CallStart, Content, Reasoning


@dataclass
class ReplyBlock:
    index: int
    head: Reasoning | Content | CallStart  # The piece that opened it.
    parts: list[str] = field(default_factory=list)
    is_cut: bool = False  # By the output limit.

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.parts)


Change = Literal["open", "grow", "close"]


class BlockSplitter:
    def __init__(self, reply: ChatReply) -> None:
        self._reply = reply
        self._last: ReplyBlock | None = None

    def feed(self, delta: Delta) -> Iterator[tuple[Change, ReplyBlock]]:
        """Each block is opened, grows by its last part any number of times, and is closed before the next opens."""
        if delta.finish and delta.finish.reason == "abort":
            # Neither dialect has a word for it, and any other would pass a cut reply off as whole.
            raise GenerationError(delta.finish.message or "The request was aborted.", 503)
        for piece in self._reply.parse(delta):
            if not isinstance(piece, Arguments):
                yield from self._turn_to(piece)
            if not isinstance(piece, CallStart):
                assert self._last, "arguments came before their call"
                self._last.parts.append(piece.text)
                yield "grow", self._last
        if delta.finish and self._last:
            self._last.is_cut = delta.finish.reason == "length"
            yield "close", self._last

    def _turn_to(self, piece: Reasoning | Content | CallStart) -> Iterator[tuple[Change, ReplyBlock]]:
        if last := self._last:
            if not isinstance(piece, CallStart) and isinstance(last.head, type(piece)):
                return
            yield "close", last
        self._last = ReplyBlock(last.index + 1 if last else 0, piece)
        yield "open", self._last
