"""POST /v1/chat/completions."""

from fastapi import APIRouter, Request, Response

from ledgerserve.frontend.chat.chat import Chat, ChatDelta, ChatStream
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.generation import Delta, Score
from ledgerserve.frontend.parsing.reply import Arguments, CallStart, Content, Piece, Reasoning
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.server.openai.chat_body import ChatRequest
from ledgerserve.server.openai.common import Envelope, Json
from ledgerserve.server.wire import read_body, takes


def chat_router(frontend: Frontend, chat: Chat) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @router.post("/v1/chat/completions", openapi_extra=takes(ChatRequest, streams=True))
    async def chat_completions(request: Request) -> Response:
        """Answers a conversation."""
        body = await read_body(request, ChatRequest)
        generation = body.chat_generation()
        conversation = await frontend.run_sized(16 * len(body.messages), body.conversation)
        parsed = await chat.start(conversation, generation, streaming=bool(body.stream))
        writer = _ChatWriter(body, parsed, frontend.tokenizer)
        reply = Envelope(frontend, body, parsed.stream, lambda: parsed.reasoning_tokens)
        if body.stream:
            return reply.streamed("chat.completion.chunk", writer.chunks)
        return await reply.whole("chat.completion", writer.whole)

    return router


class _ChatWriter:
    """Turns a request's deltas into OpenAI's choices."""

    def __init__(self, body: ChatRequest, parsed: ChatStream, tokenizer: Tokenizer) -> None:
        self._body, self._parsed, self._tokenizer = body, parsed, tokenizer
        self._begun: set[int] = set()
        self._held_reasoning: dict[int, str] = {}

    def whole(self, raw: Delta) -> Json:
        delta = self._parsed.parse(raw)
        reply = delta.message()
        message: Json = {
            "role": "assistant",
            "content": reply.content or (None if reply.tool_calls else ""),
            "refusal": None,
            "reasoning_content": reply.reasoning or None,
        }
        if reply.tool_calls:
            message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in reply.tool_calls]
        choice = {"index": delta.index, "message": message, "logprobs": None}
        return choice | _ending(delta) | self._prompt_details() | self._token_details(delta)

    def chunks(self, raw: Delta) -> list[Json]:
        """The role, each piece and the finish reason get a chunk each."""
        delta = self._parsed.parse(raw)
        pieces = self._gather_reasoning(delta) if self._body.stream_reasoning is False else delta.pieces
        chunks = [_chunk(delta.index, _change(piece)) for piece in pieces]
        if delta.token_ids and (details := self._token_details(delta)):
            # Every token is reported as it comes, even while its text is withheld.
            chunks = chunks or [_chunk(delta.index, {})]
            chunks[0] |= details
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            chunks.insert(0, _chunk(delta.index, {"role": "assistant", "content": ""}) | self._prompt_details())
        if delta.finish is not None:
            chunks.append(_chunk(delta.index, {}) | _ending(delta))
        return chunks

    def _gather_reasoning(self, delta: ChatDelta) -> list[Piece]:
        reasoning = self._held_reasoning.pop(delta.index, "")
        reasoning += "".join(piece.text for piece in delta.pieces if isinstance(piece, Reasoning))
        rest: list[Piece] = [piece for piece in delta.pieces if not isinstance(piece, Reasoning)]
        if reasoning and (rest or delta.finish):
            return [Reasoning(reasoning), *rest]
        self._held_reasoning[delta.index] = reasoning
        return rest

    def _prompt_details(self) -> Json:
        wanted = self._body.return_token_ids or self._body.return_prompt_token_ids
        return {"prompt_token_ids": self._parsed.stream.prompts[0].tokens} if wanted else {}

    def _token_details(self, delta: ChatDelta) -> Json:
        details: Json = {"token_ids": delta.token_ids} if self._body.return_token_ids else {}
        if self._body.logprobs:
            details["logprobs"] = {"content": [self._logprob(score) for score in delta.scores], "refusal": None}
        return details

    def _logprob(self, score: Score) -> Json:
        text, spell = self._tokenizer.token_text, self._tokenizer.token_bytes
        top = [{"token": text(other), "logprob": logprob, "bytes": list(spell(other))} for other, logprob in score.top]
        return {"token": text(score.token_id), "logprob": score.logprob, "bytes": list(score.raw), "top_logprobs": top}


def _chunk(index: int, change: Json) -> Json:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": None}


def _change(piece: Piece) -> Json:
    match piece:
        case Content():
            return {"content": piece.text}
        case Reasoning():
            return {"reasoning_content": piece.text}
        case CallStart():
            return {"tool_calls": [{"index": piece.index, **_call(piece.id, piece.name, "")}]}
        case Arguments():
            return {"tool_calls": [{"index": piece.index, "function": {"arguments": piece.text}}]}


def _call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _ending(delta: ChatDelta) -> Json:
    assert delta.finish is not None
    return {"finish_reason": delta.finish.reason, "matched_stop": delta.finish.matched}
