"""OpenAI's /v1/responses: the route, and a reply as output items and events."""

import itertools
import time
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from ledgerserve.frontend.chat.blocks import BlockSplitter, ReplyBlock
from ledgerserve.frontend.chat.chat import Chat, ChatReply
from ledgerserve.frontend.chat.conversation import Conversation
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.generation import Delta, GenerationError, Score
from ledgerserve.frontend.parsing.reply import CallStart, Content, Reasoning
from ledgerserve.server.delta_stream import DeltaStream
from ledgerserve.server.openai.custom_tools import InputReader, input_of
from ledgerserve.server.openai.logprobs import TextScores, logprob_rows, token_names
from ledgerserve.server.openai.responses_body import ResponsesBody
from ledgerserve.server.openai.responses_tools import Offered
from ledgerserve.server.wire import Json, json_response, read_body, sse, takes

ID_PREFIXES = {Reasoning: "rs", Content: "msg", CallStart: "fc"}
GROWING = {Reasoning: "reasoning_text", Content: "output_text"}


def responses_router(frontend: Frontend, chat: Chat) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])

    @router.post("/v1/responses", openapi_extra=takes(ResponsesBody, streams=True))
    async def create_response(request: Request) -> Response:
        """Answers a conversation, and stores nothing."""
        body, id = await read_body(request, ResponsesBody), f"resp_{uuid.uuid4().hex}"
        conversation, offered = await frontend.run_sized(len(await request.body()) // 16, body.as_conversation)
        if body.truncation == "auto":
            room = frontend.preparer.max_tokens - (body.max_output_tokens or 1)
            conversation = await _truncated(chat, conversation, room)
        reply = await chat.start(conversation, body.as_generation(id), streaming=bool(body.stream))
        writer = _ResponseWriter(frontend, body, reply, offered, id)
        if body.stream:
            return DeltaStream(frontend, reply.stream, writer.events, first=writer.opening(), failure=writer.failure)
        return await writer.whole()

    return router


async def _truncated(chat: Chat, conversation: Conversation, room: int) -> Conversation:
    """Without as few of the oldest exchanges as leave a prompt that fits. Instructions and the last exchange stay."""
    messages = conversation.messages
    starts = [0, *[at for at, message in enumerate(messages) if message.role == "user"][1:]]

    def since(start: int) -> Conversation:
        instructions = [message for message in messages[:start] if message.role in ("system", "developer")]
        return replace(conversation, messages=instructions + messages[start:])

    low, high = 0, len(starts) - 1
    while low < high:
        middle = (low + high) // 2 if low else 0  # Most conversations fit whole.
        fits = await chat.fits(since(starts[middle]), room)
        low, high = (low, middle) if fits else (middle + 1, high)
    return since(starts[low])


class _ResponseWriter:
    """A whole response is the one in the last event of its stream, so the two cannot differ."""

    def __init__(
        self, frontend: Frontend, body: ResponsesBody, reply: ChatReply, offered: dict[str, Offered], id: str
    ) -> None:
        self._reply, self._blocks, self._numbers = reply, BlockSplitter(reply), itertools.count()
        self._frontend, self._offered, self._input = frontend, offered, InputReader()
        self._scores = TextScores() if body.wants_logprobs else None
        names = token_names(frontend.tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._logprobs = partial(logprob_rows, tokenizer=frontend.tokenizer, name=names)
        self._block_scores: list[Score] = []  # Of the open block.
        self._response: Json = {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model or frontend.config.model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": False,
            **body.echoed(),
        }

    async def whole(self) -> Response:
        def render() -> Response:
            deque(self._advance(delta), maxlen=0)
            return json_response(self._response)

        (delta,) = await self._reply.stream.collect()
        return await self._frontend.run_sized(delta.logprob_count(), render)

    def opening(self) -> bytes:
        return b"".join(self._event(kind, {"response": self._response}) for kind in ("created", "in_progress"))

    def events(self, delta: Delta) -> bytes:
        return b"".join([self._event(kind, fields) for kind, fields in self._advance(delta)])

    def failure(self, error: GenerationError) -> bytes:
        code = "invalid_prompt" if error.status == 400 else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", {"response": self._response})

    def _event(self, kind: str, fields: Json) -> bytes:
        name = f"response.{kind}"
        return sse({"type": name, "sequence_number": next(self._numbers), **fields}, name)

    def _advance(self, delta: Delta) -> Iterator[tuple[str, Json]]:
        parts = self._scores.split(delta) if self._scores else [delta]
        for change, block in itertools.chain.from_iterable(map(self._blocks.feed, parts)):
            if change == "open":
                yield from self._open(block)
            elif change == "grow":
                yield from self._grow(block)
            else:
                yield from self._close(block)
        if delta.finish:
            if delta.finish.reason == "length":
                self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
            else:
                self._response |= {"status": "completed", "completed_at": int(time.time())}
            self._response["usage"] = self._usage()
            yield self._response["status"], {"response": self._response}

    def _open(self, block: ReplyBlock) -> Iterator[tuple[str, Json]]:
        self._block_scores = []
        yield "output_item.added", {"output_index": block.index, "item": self._item(block, "in_progress")}
        if not isinstance(block.head, CallStart):
            yield "content_part.added", self._place(block) | {"part": self._part(block)}

    def _grow(self, block: ReplyBlock) -> Iterator[tuple[str, Json]]:
        text = block.parts[-1]
        scores = self._scores.claim(text) if self._scores else []
        if isinstance(block.head, Content):
            self._block_scores += scores
            yield "output_text.delta", self._place(block) | {"logprobs": self._logprobs(scores), "delta": text}
        elif isinstance(block.head, Reasoning):
            yield "reasoning_text.delta", self._place(block) | {"delta": text}
        elif (kind := self._offered[block.head.name].type) == "function":
            yield "function_call_arguments.delta", self._place(block) | {"delta": text}
        elif kind == "custom" and (text := self._input.feed(text)):
            yield "custom_tool_call_input.delta", self._place(block) | {"delta": text}

    def _close(self, block: ReplyBlock) -> Iterator[tuple[str, Json]]:
        if not isinstance(block.head, CallStart):
            yield f"{GROWING[type(block.head)]}.done", self._text_fields(block) | {"text": block.text}
            yield "content_part.done", self._place(block) | {"part": self._part(block)}
        elif (tool := self._offered[block.head.name]).type == "function":
            yield "function_call_arguments.done", self._place(block) | {"name": tool.name, "arguments": block.text}
        elif tool.type == "custom":
            if rest := self._input.feed("", last=True):
                yield "custom_tool_call_input.delta", self._place(block) | {"delta": rest}
            yield "custom_tool_call_input.done", self._place(block) | {"input": input_of(block.text)}
            self._input = InputReader()
        item = self._item(block, "incomplete" if block.is_cut else "completed")
        self._response["output"].append(item)
        yield "output_item.done", {"output_index": block.index, "item": item}

    def _item(self, block: ReplyBlock, status: str) -> Json:
        item, head = {"id": self._item_id(block), "status": status}, block.head
        if isinstance(head, CallStart):
            return {**self._offered[head.name].item(block.text), **item, "call_id": head.id}
        content = [self._part(block)] if block.parts else []
        if isinstance(head, Reasoning):
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _part(self, block: ReplyBlock) -> Json:
        if isinstance(block.head, Reasoning):
            return {"type": "reasoning_text", "text": block.text}
        return {
            "type": "output_text",
            "text": block.text,
            "annotations": [],
            "logprobs": self._logprobs(self._block_scores),
        }

    def _item_id(self, block: ReplyBlock) -> str:
        return f"{ID_PREFIXES[type(block.head)]}_{self._response['id'].removeprefix('resp_')}{block.index}"

    def _place(self, block: ReplyBlock) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if isinstance(block.head, CallStart) else place | {"content_index": 0}

    def _text_fields(self, block: ReplyBlock) -> Json:
        logprobs = {"logprobs": self._logprobs(self._block_scores)} if isinstance(block.head, Content) else {}
        return self._place(block) | logprobs

    def _usage(self) -> Json:
        usage = self._reply.stream.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reply.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
