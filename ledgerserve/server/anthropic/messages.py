"""Anthropic's /v1/messages: the routes, and a reply as content blocks and events."""

import uuid
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from ledgerserve.frontend.chat.blocks import BlockSplitter, Change, ReplyBlock
from ledgerserve.frontend.chat.chat import Chat, ChatReply
from ledgerserve.frontend.chat.conversation import Conversation
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.generation import Delta, GenerationError
from ledgerserve.frontend.parsing.reply import CallStart, Content, Reasoning
from ledgerserve.frontend.parsing.scanner import load
from ledgerserve.server.anthropic.body import CountTokensBody, MessagesBody
from ledgerserve.server.anthropic.context_edits import ContextEdits
from ledgerserve.server.delta_stream import DeltaStream
from ledgerserve.server.wire import Json, anthropic_error, json_response, read_body, sse, takes

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# The type of a block's deltas, and the field that holds their text.
DELTAS = {
    Reasoning: ("thinking_delta", "thinking"),
    Content: ("text_delta", "text"),
    CallStart: ("input_json_delta", "partial_json"),
}


def messages_router(frontend: Frontend, chat: Chat) -> APIRouter:
    router = APIRouter(tags=["Anthropic"])

    async def conversation_of(request: Request, body: CountTokensBody) -> tuple[Conversation, list[Json]]:
        """With the edits that cleared tool uses."""
        conversation = await frontend.run_sized(len(await request.body()) // 16, body.as_conversation)
        return await (body.context_management or ContextEdits()).clear_tool_uses(conversation, chat.tokens)

    @router.post("/v1/messages", openapi_extra=takes(MessagesBody, streams=True))
    async def create_message(request: Request) -> Response:
        """Answers a conversation."""
        body, id = await read_body(request, MessagesBody), f"msg_{uuid.uuid4().hex}"
        conversation, edits = await conversation_of(request, body)
        reply = await chat.start(conversation, body.as_generation(id), streaming=bool(body.stream))
        head = {"id": id, "type": "message", "role": "assistant", "model": body.model or frontend.config.model_name}
        tail = {"context_management": {"applied_edits": edits}} if edits else {}
        if body.stream:
            return DeltaStream(frontend, reply.stream, _writer(reply, head, tail), failure=_failure)
        (delta,) = await reply.stream.collect()
        content = [_content(block) for change, block in BlockSplitter(reply).feed(delta) if change == "close"]
        return json_response({**head, "content": content, **_stop(reply, delta), "usage": _usage(reply), **tail})

    @router.post("/v1/messages/count_tokens", openapi_extra=takes(CountTokensBody))
    async def count_tokens(request: Request) -> Response:
        """Counts the tokens of a conversation, with its system prompt and tools."""
        conversation, edits = await conversation_of(request, await read_body(request, CountTokensBody))
        tokens = len(await chat.tokens(conversation))
        original = {"original_input_tokens": tokens + sum(edit["cleared_input_tokens"] for edit in edits)}
        return json_response({"input_tokens": tokens} | ({"context_management": original} if edits else {}))

    return router


def _writer(reply: ChatReply, head: Json, tail: Json) -> Callable[[Delta], bytes]:
    blocks, has_started = BlockSplitter(reply), False

    def write(delta: Delta) -> bytes:
        nonlocal has_started
        events = []
        if not has_started:  # Not sooner: its usage tells how much of the prompt was cached.
            usage = _usage(reply) | {"output_tokens": 0}
            message: Json = {**head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            events.append(_event("message_start", message=message))
            has_started = True
        events += [_block_event(change, block) for change, block in blocks.feed(delta)]
        if delta.finish:
            events.append(_event("message_delta", delta=_stop(reply, delta), usage=_usage(reply), **tail))
            events.append(_event("message_stop"))
        return b"".join(events)

    return write


def _block_event(change: Change, block: ReplyBlock) -> bytes:
    if change == "open":
        return _event("content_block_start", index=block.index, content_block=_content(block))
    if change == "grow":
        kind, field = DELTAS[type(block.head)]
        return _event("content_block_delta", index=block.index, delta={"type": kind, field: block.parts[-1]})
    return _event("content_block_stop", index=block.index)


def _event(kind: str, **fields: Any) -> bytes:
    return sse({"type": kind, **fields}, kind)


def _failure(error: GenerationError) -> bytes:
    return sse(anthropic_error(error), "error")


def _content(block: ReplyBlock) -> Json:
    if isinstance(block.head, Reasoning):
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if isinstance(block.head, Content):
        return {"type": "text", "text": block.text}
    # `input` must be an object even if the call was cut off. The stop reason then says so.
    return {"type": "tool_use", "id": block.head.id, "name": block.head.name, "input": load(block.text) or {}}


def _stop(reply: ChatReply, delta: Delta) -> Json:
    reason, matched = reply.ending(delta)
    if isinstance(matched, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": matched}
    if reason == "length" and delta.completion_tokens < (reply.stream.prompts[0].request.max_tokens or 0):
        return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
    return {"stop_reason": STOP_REASONS[reason], "stop_sequence": None}


def _usage(reply: ChatReply) -> Json:
    """Here, unlike in OpenAI's dialects, `input_tokens` leaves out the cached ones."""
    usage = reply.stream.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
