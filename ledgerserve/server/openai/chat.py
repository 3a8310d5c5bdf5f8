"""POST /v1/chat/completions."""

from fastapi import APIRouter, Request, Response

from ledgerserve.frontend.chat.chat import Chat, ChatReply
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.generation import Delta, Score
from ledgerserve.frontend.parsing.reply import Arguments, CallStart, Content, Piece, Reasoning
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.server.openai.chat_body import ChatRequest
from ledgerserve.server.openai.common import Envelope
from ledgerserve.server.wire import Json, read_body, takes


def chat_router(frontend: Frontend, chat: Chat) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @router.post("/v1/chat/completions", openapi_extra=takes(ChatRequest, streams=True))
    async def chat_completions(request: Request) -> Response:
        """Answers a conversation."""
        body = await read_body(request, ChatRequest)
        generation = body.chat_generation()
        conversation = await frontend.run_sized(16 * len(body.messages), body.conversation)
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
        self._begun: set[int] = set()
        self._held_reasoning: dict[int, str] = {}

    def whole(self, delta: Delta) -> Json:
        pieces = self._reply.parse(delta)
        arguments = {piece.index: piece.text for piece in pieces if isinstance(piece, Arguments)}
        calls = [_call(piece, arguments.get(piece.index, "")) for piece in pieces if isinstance(piece, CallStart)]
        message: Json = {
            "role": "assistant",
            "content": _text(pieces, Content) or (None if calls else ""),
            "refusal": None,
            "reasoning_content": _text(pieces, Reasoning) or None,
        }
        if calls:
            message["tool_calls"] = calls
        choice = {"index": delta.index, "message": message, "logprobs": None}
        return choice | self._ending(delta) | self._prompt_details() | self._token_details(delta)

    def chunks(self, delta: Delta) -> list[Json]:
        """The role, each piece and the finish reason get a chunk each."""
        pieces = self._reply.parse(delta)
        if self._body.stream_reasoning is False:
            pieces = self._gather_reasoning(delta, pieces)
        chunks = [_chunk(delta.index, _change(piece)) for piece in pieces]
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

    def _gather_reasoning(self, delta: Delta, pieces: list[Piece]) -> list[Piece]:
        reasoning = self._held_reasoning.pop(delta.index, "") + _text(pieces, Reasoning)
        rest: list[Piece] = [piece for piece in pieces if not isinstance(piece, Reasoning)]
        if reasoning and (rest or delta.finish):
            return [Reasoning(reasoning), *rest]
        self._held_reasoning[delta.index] = reasoning
        return rest

    def _ending(self, delta: Delta) -> Json:
        reason, matched = self._reply.ending(delta)
        return {"finish_reason": reason, "matched_stop": matched}

    def _prompt_details(self) -> Json:
        wanted = self._body.return_token_ids or self._body.return_prompt_token_ids
        return {"prompt_token_ids": self._reply.stream.prompts[0].tokens} if wanted else {}

    def _token_details(self, delta: Delta) -> Json:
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
            return {"tool_calls": [{"index": piece.index, **_call(piece, "")}]}
        case Arguments():
            return {"tool_calls": [{"index": piece.index, "function": {"arguments": piece.text}}]}


def _call(start: CallStart, arguments: str) -> Json:
    return {"id": start.id, "type": "function", "function": {"name": start.name, "arguments": arguments}}


def _text(pieces: list[Piece], kind: type[Content | Reasoning]) -> str:
    return "".join(piece.text for piece in pieces if isinstance(piece, kind))
