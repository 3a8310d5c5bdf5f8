"""Ollama's routes that run a model."""

import math
import re
import time
from dataclasses import replace
from functools import partial

import msgspec
from fastapi import APIRouter, Request, Response

from ledgerserve.frontend import limits
from ledgerserve.frontend.chat.chat import Chat, ChatReply
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.grammar.builder import output_grammar
from ledgerserve.frontend.pooling.request import PoolRequest, PoolResult
from ledgerserve.frontend.stream import Stream
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.model_names import untagged
from ledgerserve.server.ollama.body import OllamaChatRequest, OllamaFields, OllamaGenerateRequest
from ledgerserve.server.ollama.replies import ReplyWriter, Said, Shape, head
from ledgerserve.server.rows import Rows
from ledgerserve.server.wire import json_response, read_body, takes

_NO_TIME = re.compile(r"0+(\.0*)?[a-z]*")


class OllamaEmbedRequest(msgspec.Struct):
    model: limits.Label | None = None
    input: str | list[str] | None = None
    truncate: bool | None = None
    dimensions: limits.Count | None = None


class OllamaEmbeddingsRequest(msgspec.Struct):
    model: limits.Label | None = None
    prompt: str | None = None


def ollama_router(frontend: Frontend, chat: Chat) -> APIRouter:
    router, name = APIRouter(tags=["Ollama"]), frontend.config.model_name

    async def pool(
        model: str | None, texts: list[str], param: str, *, cuts: bool, dimensions: int | None = None
    ) -> list[PoolResult]:
        request = PoolRequest(
            inputs=texts,
            dimensions=dimensions or None,
            truncate=-1 if cuts else None,
            model=model and untagged(model, [frontend]),
            names={"inputs": param},
        )
        return await frontend.pool(request)

    @router.post("/api/chat", openapi_extra=takes(OllamaChatRequest, lines=True))
    async def ollama_chat(request: Request) -> Response:
        """Answers a conversation."""
        began_ns, body = time.monotonic_ns(), await read_body(request, OllamaChatRequest)
        if not body.messages:
            return _loaded(body, name, Said.as_message)
        conversation = await frontend.run_sized(len(await request.body()) // 16, body.conversation)
        reply = await chat.start(conversation, body.generation(frontend), streaming=True)
        writer = ReplyWriter(reply, frontend.tokenizer, body.model or name, Said.as_message, began_ns)
        return await writer.respond(streams=body.streams)

    @router.post("/api/generate", openapi_extra=takes(OllamaGenerateRequest, lines=True))
    async def ollama_generate(request: Request) -> Response:
        """Answers a prompt, or with `raw` continues it."""
        began_ns, body = time.monotonic_ns(), await read_body(request, OllamaGenerateRequest)
        if not (body.prompt or body.images):
            return _loaded(body, name, Said.as_response)
        is_raw = body.raw or frontend.tokenizer.chat_template() is None
        reply = await (_continue(frontend, body) if is_raw else _answer(frontend, chat, body))
        writer = ReplyWriter(reply, frontend.tokenizer, body.model or name, Said.as_response, began_ns)
        return await writer.respond(streams=body.streams, with_context=not (is_raw or body.images))

    @router.post("/api/embed", openapi_extra=takes(OllamaEmbedRequest))
    async def ollama_embed(request: Request) -> Response:
        """Gives vectors of length 1. Long input is cut, unless `truncate` is false."""
        began_ns, body = time.monotonic_ns(), await read_body(request, OllamaEmbedRequest)
        texts, results = [body.input] if isinstance(body.input, str) else body.input, []
        if body.input and texts:
            results = await pool(
                body.model, texts, "input", cuts=body.truncate is not False, dimensions=body.dimensions
            )
        counts = {
            "total_duration": time.monotonic_ns() - began_ns,
            "prompt_eval_count": sum(result.prompt_tokens for result in results),
        }
        return json_response(
            {"model": body.model or name, "embeddings": Rows(partial(_unit, frontend), results), **counts}
        )

    @router.post("/api/embeddings", openapi_extra=takes(OllamaEmbeddingsRequest))
    async def ollama_embeddings(request: Request) -> Response:
        """The older route, for one text. It gives the model's vector as it is."""
        if not (body := await read_body(request, OllamaEmbeddingsRequest)).prompt:
            return json_response({"embedding": []})
        (result,) = await pool(body.model, [body.prompt], "prompt", cuts=True)
        return json_response({"embedding": result.values})

    return router


def _loaded(body: OllamaFields, name: str, shape: Shape) -> Response:
    """With nothing to answer, Ollama only loads the model, or unloads it."""
    if _NO_TIME.fullmatch(str(body.keep_alive)):
        remedy = "Use /release_memory_occupation, or start the server with --sleep-after-idle."
        raise RequestError(f"`keep_alive` cannot unload a model here. {remedy}", "keep_alive")
    return json_response(head(body.model or name) | shape(Said()) | {"done": True, "done_reason": "load"})


async def _answer(frontend: Frontend, chat: Chat, body: OllamaGenerateRequest) -> ChatReply:
    preparer, context = frontend.preparer, body.context or []
    if len(context) > preparer.max_tokens:
        raise preparer.too_long(f"at least {len(context)}", preparer.max_tokens, "context")
    preparer.check_ids(context, "context")
    earlier = await frontend.run_sized(
        len(context), partial(frontend.tokenizer.decode, context, skip_special_tokens=False)
    )
    return await chat.start(body.conversation(), body.generation(frontend), streaming=True, earlier=earlier)


async def _continue(frontend: Frontend, body: OllamaGenerateRequest) -> Stream:
    for field in "system", "context", "images", "think":
        if getattr(body, field):
            raise RequestError(f"`{field}` needs the model's chat template, and no `raw`. Leave it out.", field)
    grammar = await output_grammar(output) if (output := body.output_format()) else None
    return await frontend.generate(
        [replace(body.generation(frontend), prompt=body.prompt or "", grammar=grammar)], streaming=True
    )


def _unit(frontend: Frontend, result: PoolResult) -> list[float]:
    assert frontend.spec.pooling is not None
    values = result.values
    length = 1 if frontend.spec.pooling.normalizes else math.hypot(*values) or 1
    return [value / length for value in values]
