"""Chat in no dialect: a conversation in; reasoning, content and tool calls out."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from ledgerserve.frontend.chat.conversation import Conversation, Message, ToolCall
from ledgerserve.frontend.chat.template import ChatTemplate
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.generation import Delta, Generation, Score, Usage
from ledgerserve.frontend.grammar.builder import GrammarBuilder
from ledgerserve.frontend.limits import MAX_TOKENIZE_CHARS
from ledgerserve.frontend.parsing.parser import END_THINK, ReplyParser, ReplyStructure
from ledgerserve.frontend.parsing.reply import Arguments, CallStart, Content, Piece, Reasoning
from ledgerserve.frontend.stream import Stream
from ledgerserve.frontend.tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatFinish:
    reason: Literal["stop", "length", "tool_calls", "abort"]
    matched: int | str | None
    message: str  # Why it was aborted.


@dataclass(frozen=True)
class ChatDelta:
    """What one choice has gained. Joined, the deltas do not depend on how they were cut."""

    index: int
    pieces: list[Piece]  # May be empty while the parser holds text back.
    token_ids: list[int]
    scores: list[Score]  # One for each token, those of reasoning and markers too.
    completion_tokens: int  # So far.
    finish: ChatFinish | None

    def message(self) -> Message:
        """The reply, if this delta is the whole of it."""
        starts = [piece for piece in self.pieces if isinstance(piece, CallStart)]
        arguments = {piece.index: piece.text for piece in self.pieces if isinstance(piece, Arguments)}
        return Message(
            "assistant",
            content="".join(piece.text for piece in self.pieces if isinstance(piece, Content)),
            reasoning="".join(piece.text for piece in self.pieces if isinstance(piece, Reasoning)),
            tool_calls=tuple(ToolCall(start.id, start.name, arguments.get(start.index, "")) for start in starts),
        )


class ChatStream:
    """A `Stream`, parsed. Unless it is streaming, each choice gives one delta."""

    def __init__(self, stream: Stream, structure: ReplyStructure, tokenizer: Tokenizer) -> None:
        self.stream = stream
        self.reasoning_tokens = 0  # Of the choices that have finished.
        self._tokenizer = tokenizer
        self._parsers = [ReplyParser(structure) for _ in stream.choices]
        self._token_ids: list[list[int]] = [[] for _ in stream.choices]

    @property
    def usage(self) -> Usage:
        return self.stream.usage

    async def __aiter__(self) -> AsyncGenerator[ChatDelta, None]:
        async with aclosing(aiter(self.stream)) as deltas:
            async for delta in deltas:
                yield self.parse(delta)

    async def collect(self) -> list[ChatDelta]:
        return [self.parse(delta) for delta in await self.stream.collect()]

    def close(self) -> None:
        self.stream.close()

    def parse(self, delta: Delta) -> ChatDelta:
        """For callers that read `stream` themselves. Each delta must come here once, in order."""
        parser, finish = self._parsers[delta.index], None
        pieces = parser.feed(delta.text, last=delta.finish is not None)
        self._token_ids[delta.index] += delta.token_ids
        if ending := delta.finish:
            if ending.reason == "stop" and parser.made_calls:
                finish = ChatFinish("tool_calls", None, "")
            else:
                finish = ChatFinish(ending.reason, ending.matched, ending.message)
            if parser.has_reasoned:
                self.reasoning_tokens += self._count_reasoning(self._token_ids[delta.index])
        return ChatDelta(delta.index, pieces, delta.token_ids, delta.scores, delta.completion_tokens, finish)

    def _count_reasoning(self, token_ids: list[int]) -> int:
        """The tokens up to the one that closes the reasoning."""
        marker, recent = END_THINK.encode(), b""
        for count, token_id in enumerate(token_ids, 1):
            if marker in (recent := recent[-len(marker) :] + self._tokenizer.token_bytes(token_id)):
                return count
        return len(token_ids)


class Chat:
    def __init__(self, frontend: Frontend) -> None:
        self.template = ChatTemplate(frontend.config, frontend.tokenizer)
        self._frontend = frontend

    async def tokens(self, conversation: Conversation) -> list[int]:
        """The prompt, whether or not it fits the context."""
        frontend, prompt = self._frontend, await self._render(conversation)
        if len(prompt) > MAX_TOKENIZE_CHARS:
            frontend.preparer.refuse_hopeless(len(prompt), conversation.param)
        return await frontend.run_sized(
            len(prompt), lambda: frontend.tokenizer.encode(prompt, add_special_tokens=False)
        )

    async def start(self, conversation: Conversation, generation: Generation, *, streaming: bool) -> ChatStream:
        """Validates and submits. `generation` gives the sampling; its prompt and grammar are replaced."""
        frontend, prompt = self._frontend, await self._render(conversation)
        structure = ReplyStructure(
            conversation, self.template.call_format, self.template.thinking(conversation, prompt)
        )
        marker_ids = self.template.token_ids(structure.markers)
        generation = replace(
            generation,
            prompt=prompt,
            add_special_tokens=False,
            use_model_defaults=True,
            grammar=await _grammar(structure, marker_ids) if structure.is_enforced else None,
            shown_token_ids=frozenset(marker_ids.values()),
            names={"prompt": conversation.param, **generation.names},
        )
        return ChatStream(await frontend.generate([generation], streaming=streaming), structure, frontend.tokenizer)

    async def _render(self, conversation: Conversation) -> str:
        # With its keys, a short message counts for about as much as it costs to render.
        given = len(msgspec.json.encode((conversation.messages, conversation.tools, conversation.template_kwargs)))
        if given > MAX_TOKENIZE_CHARS:
            self._frontend.preparer.refuse_hopeless(given, conversation.param)
        return await self._frontend.run_sized(given, lambda: self.template.render(conversation))


async def _grammar(structure: ReplyStructure, marker_ids: dict[str, int]) -> str:
    format = structure.conversation.format
    grammar = GrammarBuilder(
        format.param if format and not structure.conversation.callable_tools else "tools", marker_ids
    )
    return await grammar.compile(await asyncio.to_thread(structure.enforce, grammar))
