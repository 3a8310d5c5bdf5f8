"""Starts the reply to a conversation, and parses its choices into reasoning, content and tool calls."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import msgspec

from ledgerserve.frontend.chat.conversation import Conversation
from ledgerserve.frontend.chat.template import ChatTemplate
from ledgerserve.frontend.chat.translation import PART_SEPARATOR
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.generation import Delta, Generation
from ledgerserve.frontend.grammar.builder import GrammarBuilder
from ledgerserve.frontend.images.marks import ImageSource, split_at_marks, take_sources
from ledgerserve.frontend.limits import MAX_TOKENIZE_CHARS
from ledgerserve.frontend.parsing.parser import ReplyParser, ReplyStructure
from ledgerserve.frontend.parsing.pattern import opening
from ledgerserve.frontend.parsing.reply import Piece
from ledgerserve.frontend.stream import Stream
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import RequestError


class ChatReply:
    """A `Stream`, and a parser for each of its choices."""

    def __init__(self, stream: Stream, structure: ReplyStructure, tokenizer: Tokenizer) -> None:
        self.stream = stream
        self.reasoning_tokens = 0  # Of the choices that have finished.
        self._tokenizer, self._end_of_reasoning = tokenizer, opening(structure.reasoning.end).encode()
        self._parsers = [ReplyParser(structure) for _ in stream.choices]
        self._token_ids: list[list[int]] = [[] for _ in stream.choices]

    def parse(self, delta: Delta) -> list[Piece]:
        """Each delta of `stream` must come here once, in order. Empty while the parser holds text back."""
        parser = self._parsers[delta.index]
        self._token_ids[delta.index] += delta.token_ids
        if delta.finish is None:
            return parser.feed(delta.text)
        # A stop string cuts a reply as the output limit does.
        cut = delta.finish.reason != "stop" or isinstance(delta.finish.matched, str)
        pieces = parser.feed(delta.text, last=True, cut=cut)
        if parser.has_reasoned:
            self.reasoning_tokens += self._count_reasoning(self._token_ids[delta.index])
        return pieces

    def ending(self, delta: Delta) -> tuple[Literal["stop", "length", "tool_calls", "abort"], int | str | None]:
        """The finish reason and the stop that matched, once a choice's last delta has been parsed."""
        assert delta.finish is not None
        if delta.finish.reason == "stop" and self._parsers[delta.index].made_calls:
            return "tool_calls", None
        return delta.finish.reason, delta.finish.matched

    def _count_reasoning(self, token_ids: list[int]) -> int:
        """The tokens up to the one that closes the reasoning."""
        marker, recent = self._end_of_reasoning, b""
        for count, token_id in enumerate(token_ids, 1):
            if marker in (recent := recent[-len(marker) :] + self._tokenizer.token_bytes(token_id)):
                return count
        return len(token_ids)


class Chat:
    def __init__(self, frontend: Frontend) -> None:
        self.template = ChatTemplate(frontend.config, frontend.tokenizer)
        self._frontend = frontend

    async def tokens(self, conversation: Conversation) -> Sequence[int]:
        """The prompt, whether or not it fits the context."""
        prompt, images = await self._render(conversation)
        request = Generation(
            prompt=prompt, images=images, add_special_tokens=False, names={"prompt": conversation.param}
        )
        return (await self._frontend.inputs(request, only_counted=True)).tokens

    async def fits(self, conversation: Conversation, room: int) -> bool:
        try:
            prompt, images = await self._render(conversation)
            if images:
                return len(await self.tokens(conversation)) <= room
            tokens = await self._frontend.encode(prompt, conversation.param, add_special_tokens=False, must_fit=True)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return False
        return len(tokens) <= room

    async def start(
        self, conversation: Conversation, generation: Generation, *, streaming: bool, earlier: str = ""
    ) -> ChatReply:
        """Validates and submits. It fills in the prompt and grammar of `generation`. `earlier` precedes the prompt."""
        frontend, (prompt, images) = self._frontend, await self._render(conversation)
        structure = self.template.reply_structure(conversation, prompt)
        marker_ids = self.template.token_ids(structure.patterns)
        if (stops := frontend.tokenizer.chat_stops) and not generation.ignore_eos:
            own = [generation.stop] if isinstance(generation.stop, str) else generation.stop or ()
            generation.stop = [*stops, *own]
        generation.prompt, generation.images = earlier + prompt, images
        generation.add_special_tokens, generation.use_model_defaults = False, True
        generation.grammar = await _grammar(structure, marker_ids) if structure.is_enforced else None
        generation.shown_token_ids = frozenset(marker_ids.values())
        generation.names = {"prompt": conversation.param, **generation.names}
        return ChatReply(await frontend.generate([generation], streaming=streaming), structure, frontend.tokenizer)

    async def _render(self, conversation: Conversation) -> tuple[str, list[ImageSource]]:
        """The prompt has a mark for each image."""
        images: list[ImageSource] = []
        contents = [take_sources(message.content, images, PART_SEPARATOR) for message in conversation.messages]
        if images:
            self._frontend.check_images(images)
            messages = zip(conversation.messages, contents, strict=True)
            conversation = replace(conversation, messages=[replace(one, content=content) for one, content in messages])
        # With its keys, a short message counts for about as much as it costs to render.
        given = len(msgspec.json.encode((conversation.messages, conversation.tools, conversation.template_kwargs)))
        if given > MAX_TOKENIZE_CHARS:
            self._frontend.preparer.refuse_hopeless(given, conversation.param)
        prompt = await self._frontend.run_sized(given, lambda: self.template.render(conversation))
        if images and (unshown := set(range(len(images))).difference(split_at_marks(prompt)[1])):
            param = images[min(unshown)].param
            raise RequestError(f"The chat template leaves out the image `{param}`. Put it in a user's message.", param)
        return prompt, images


async def _grammar(structure: ReplyStructure, marker_ids: dict[str, int]) -> str:
    format = structure.conversation.format
    grammar = GrammarBuilder(
        format.param if format and not structure.conversation.callable_tools else "tools", marker_ids
    )
    return await grammar.compile(await asyncio.to_thread(structure.enforce, grammar, marker_ids))
