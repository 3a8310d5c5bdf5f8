"""SGLang's routes that compute: generate, tokenize and detokenize."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from ledgerserve.frontend import limits
from ledgerserve.frontend.chat.chat import Chat
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.unread_ids import UnreadIds
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.delta_stream import DeltaStream
from ledgerserve.server.native.generate import GenerateRequest, start
from ledgerserve.server.openai.chat_body import ChatMessage, ChatRequest, ChatTool
from ledgerserve.server.wire import DONE, json_response, read_body, sse, takes


class TokenizeRequest(msgspec.Struct):
    """Give `prompt` or `messages`. With `messages`, the body is read as that of a chat completion."""

    prompt: str | list[str] | None = None
    add_special_tokens: bool | None = None
    messages: list[ChatMessage] | None = None
    tools: list[ChatTool] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None


class DetokenizeRequest(msgspec.Struct):
    tokens: list[limits.TokenId | list[limits.TokenId]]
    skip_special_tokens: bool | None = None

    id_fields = ("tokens",)


def native_router(frontend: Frontend, chat: Chat) -> APIRouter:
    router = APIRouter(tags=["native"])

    @router.post("/generate", openapi_extra=takes(GenerateRequest, streams=True))
    @router.put("/generate", openapi_extra=takes(GenerateRequest, streams=True))
    async def generate(request: Request) -> Response:
        """Continues texts or lists of token ids."""
        body = await read_body(request, GenerateRequest)
        replies = await start(frontend, body)
        if body.stream:
            return DeltaStream(
                frontend,
                replies.stream,
                lambda delta: sse(replies.write(delta)),
                last=lambda: DONE,
                reserve=replies.reserve,
            )
        return json_response(await replies.whole())

    @router.post("/tokenize", openapi_extra=takes(TokenizeRequest))
    @router.post("/v1/tokenize", openapi_extra=takes(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, TokenizeRequest)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("Give either `prompt` or `messages`.", "prompt")
        if body.prompt is None:
            chat_body = await read_body(request, ChatRequest)
            lists = [await chat.tokens(await frontend.run_sized(16 * len(chat_body.messages), chat_body.conversation))]
        else:
            texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
            limits.check_prompt_count(len(texts), "prompt")
            lists = [*await frontend.tokenize(texts, "prompt", add_special_tokens=body.add_special_tokens is not False)]
        many, counts = isinstance(body.prompt, list), [len(tokens) for tokens in lists]
        found = {"tokens": lists if many else lists[0], "count": counts if many else counts[0]}
        return json_response(found | {"max_model_len": frontend.preparer.max_tokens})

    @router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    @router.post("/v1/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, DetokenizeRequest)
        size = len(await request.body())
        return json_response({"text": await frontend.run_sized(size // 8, lambda: _detokenize(frontend, body))})

    return router


def _detokenize(frontend: Frontend, body: DetokenizeRequest) -> str | list[str]:
    kinds = {int} if isinstance(body.tokens, UnreadIds) else set(map(type, body.tokens))
    if len(kinds) > 1:
        raise RequestError("`tokens` mixes token ids and lists of them. Give one kind.", "tokens")
    many = bool(kinds - {int})
    lists: list[Any] = body.tokens if many else [body.tokens]
    limits.check_prompt_count(len(lists), "tokens")
    count, limit = sum(map(len, lists)), max(limits.MAX_DETOKENIZE_TOKENS, frontend.preparer.max_tokens)
    if count > limit:
        raise RequestError(f"`tokens` holds {count} token ids, and the limit is {limit}. Split it.", "tokens")
    texts = []
    for token_ids in lists:
        frontend.preparer.check_ids(token_ids, "tokens")
        texts.append(frontend.tokenizer.decode(token_ids, skip_special_tokens=body.skip_special_tokens is not False))
    return texts if many else texts[0]
