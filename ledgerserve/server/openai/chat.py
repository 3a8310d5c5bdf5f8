"""POST /v1/chat/completions."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response

from ledgerserve.frontend.chat.chat import Chat, ChatReply
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.generation import Delta
from ledgerserve.frontend.parsing.reply import Arguments, CallStart, Content, Piece, Reasoning
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.server.openai.chat_body import ChatRequest
from ledgerserve.server.openai.common import Envelope
from ledgerserve.server.openai.custom_tools import InputReader, input_of
from ledgerserve.server.openai.logprobs import logprob_rows, token_names
from ledgerserve.server.wire import Json, read_body, takes


def chat_router(frontend: Frontend, chat: Chat) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @router.post("/v1/chat/completions", openapi_extra=takes(ChatRequest, streams=True))
    async def chat_completions(request: Request) -> Response:
        """Answers a conversation."""
        body = await read_body(request, ChatRequest)
        generation = body.chat_generation()
        conversation = await frontend.run_sized(len(await request.body()) // 16, body.conversation)
        reply = await chat.start(conversation, generation, streaming=bool(body.stream))
        writer = _ChatWriter(body, reply, frontend.tokenizer)
        envelope = Envelope(frontend, body, reply.stream, lambda: reply.reasoning_tokens)
        if body.stream:
            return envelope.streamed("chat.completion.chunk", writer.chunks)
        return await envelope.whole("chat.completion", writer.whole)

    return router


class _ChatWriter:
    """Turns a request's deltas into OpenAI's choices."""

    def __init__(self, body: ChatRequest, reply: ChatReply, tokenizer: Tokenizer) -> None:
        self._body, self._reply, self._tokenizer = body, reply, tokenizer
        self._token_names = token_names(tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._shows_reasoning = body.shows_reasoning
        # Then most chunks hold a text and nothing else.
        self._is_plain = not (body.logprobs or body.return_token_ids or body.stream_reasoning is False)
        self._begun: set[int] = set()
        self._held_reasoning: dict[int, str] = {}
        self._custom = {tool.custom.name for tool in body.tools or () if tool.custom}
        self._inputs: dict[int, tuple[int, InputReader]] = {}  # By choice, the custom call that it is writing.

    def whole(self, delta: Delta) -> Json:
        pieces = self._parse(delta)
        arguments = {piece.index: piece.text for piece in pieces if isinstance(piece, Arguments)}
        calls = [self._call(piece, arguments.get(piece.index, "")) for piece in pieces if isinstance(piece, CallStart)]
        message: Json = {
            "role": "assistant",
            "content": _text(pieces, Content) or (None if calls else ""),
            "refusal": None,
            "reasoning_content": _text(pieces, Reasoning) or None,
        }
        if calls and self._body.functions:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        choice = {"index": delta.index, "message": message, "logprobs": None}
        return choice | self._ending(delta) | self._prompt_details() | self._token_details(delta)

    def chunks(self, delta: Delta) -> list[Json]:
        """The role, each piece and the finish reason get a chunk each."""
        pieces = self._parse(delta)
        if self._is_plain and len(pieces) == 1 and delta.finish is None and delta.index in self._begun:
            if isinstance(piece := pieces[0], Content):
                return [_chunk(delta.index, {"content": piece.text})]
            if isinstance(piece, Reasoning):
                return [_chunk(delta.index, {"reasoning_content": piece.text})]
        if self._body.stream_reasoning is False:
            pieces = self._gather_reasoning(delta, pieces)
        chunks = [_chunk(delta.index, change) for change in self._changes(delta, pieces)]
        if delta.token_ids and (details := self._token_details(delta)):
            # Every token is reported as it comes, even while its text is withheld.
            chunks = chunks or [_chunk(delta.index, {})]
            chunks[0] |= details
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            chunks.insert(0, _chunk(delta.index, {"role": "assistant", "content": ""}) | self._prompt_details())
        if delta.finish is not None:
            chunks.append(_chunk(delta.index, {}) | self._ending(delta))
        return chunks

    def _parse(self, delta: Delta) -> list[Piece]:
        pieces = self._reply.parse(delta)
        return pieces if self._shows_reasoning else [piece for piece in pieces if not isinstance(piece, Reasoning)]

    def _changes(self, delta: Delta, pieces: list[Piece]) -> Iterator[Json]:
        for piece in pieces:
            match piece:
                case Content():
                    yield {"content": piece.text}
                case Reasoning():
                    yield {"reasoning_content": piece.text}
                case CallStart() if self._body.functions:
                    yield {"function_call": {"name": piece.name, "arguments": ""}}
                case Arguments() if self._body.functions:
                    yield {"function_call": {"arguments": piece.text}}
                case CallStart():
                    yield from self._more_input(delta.index, None)
                    if piece.name in self._custom:
                        self._inputs[delta.index] = piece.index, InputReader()
                    yield {"tool_calls": [{"index": piece.index, **self._call(piece, "")}]}
                case Arguments() if delta.index in self._inputs:
                    yield from self._more_input(delta.index, piece.text)
                case Arguments():
                    yield {"tool_calls": [{"index": piece.index, "function": {"arguments": piece.text}}]}
        if delta.finish:
            yield from self._more_input(delta.index, None)

    def _more_input(self, choice: int, arguments: str | None) -> Iterator[Json]:
        """None ends the custom call, if there is one."""
        if choice in self._inputs:
            index, reader = self._inputs.pop(choice) if arguments is None else self._inputs[choice]
            if text := reader.feed(arguments or "", last=arguments is None):
                yield {"tool_calls": [{"index": index, "custom": {"input": text}}]}

    def _call(self, start: CallStart, arguments: str) -> Json:
        if start.name in self._custom:
            return {"id": start.id, "type": "custom", "custom": {"name": start.name, "input": input_of(arguments)}}
        return {"id": start.id, "type": "function", "function": {"name": start.name, "arguments": arguments}}

    def _gather_reasoning(self, delta: Delta, pieces: list[Piece]) -> list[Piece]:
        reasoning = self._held_reasoning.pop(delta.index, "") + _text(pieces, Reasoning)
        rest: list[Piece] = [piece for piece in pieces if not isinstance(piece, Reasoning)]
        if reasoning and (rest or delta.finish):
            return [Reasoning(reasoning), *rest]
        self._held_reasoning[delta.index] = reasoning
        return rest

    def _ending(self, delta: Delta) -> Json:
        reason, matched = self._reply.ending(delta)
        is_old_call = reason == "tool_calls" and self._body.functions
        return {"finish_reason": "function_call" if is_old_call else reason, "matched_stop": matched}

    def _prompt_details(self) -> Json:
        wanted = self._body.return_token_ids or self._body.return_prompt_token_ids
        return {"prompt_token_ids": self._reply.stream.prompts[0].tokens} if wanted else {}

    def _token_details(self, delta: Delta) -> Json:
        details: Json = {"token_ids": delta.token_ids} if self._body.return_token_ids else {}
        if self._body.logprobs:
            details["logprobs"] = {
                "content": logprob_rows(delta.scores, self._tokenizer, self._token_names),
                "refusal": None,
            }
        return details


def _chunk(index: int, change: Json) -> Json:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": None}


def _text(pieces: list[Piece], kind: type[Content | Reasoning]) -> str:
    return "".join(piece.text for piece in pieces if isinstance(piece, kind))
