"""The routes that a --backend can name: how to ask each, and how to read its replies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, Literal, NamedTuple

import msgspec

from ledgerserve.bench.datasets import BenchConversation
from ledgerserve.bench.tokenizer import BenchTokenizer, Message

Route = Literal["/generate", "/v1/completions", "/v1/chat/completions", "/v1/embeddings"]
Prompt = str | list[int] | list[Message]


class ServerKind(NamedTuple):
    route: Route
    port: int = 30000
    flush_route: str = "/flush_cache"


BACKENDS = {
    "sglang": ServerKind("/generate"),
    "sglang-native": ServerKind("/generate"),
    "sglang-oai": ServerKind("/v1/completions"),
    "sglang-oai-chat": ServerKind("/v1/chat/completions"),
    "sglang-embedding": ServerKind("/v1/embeddings"),
    "openai": ServerKind("/v1/completions"),
    "openai-chat": ServerKind("/v1/chat/completions"),
    "openai-embedding": ServerKind("/v1/embeddings"),
    "vllm": ServerKind("/v1/completions", 8000, "/reset_prefix_cache"),
    "vllm-chat": ServerKind("/v1/chat/completions", 8000, "/reset_prefix_cache"),
    "vllm-embedding": ServerKind("/v1/embeddings", 8000, "/reset_prefix_cache"),
    "lmdeploy": ServerKind("/v1/completions", 23333),
    "lmdeploy-chat": ServerKind("/v1/chat/completions", 23333),
}


class ReplyError(Exception):
    """The server reported a failure, or sent something that is no reply."""


class Chunk(NamedTuple):
    """One streamed chunk, or a whole reply. The counts are totals so far, and None unless the server gave them."""

    text: str
    finished: bool
    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None


@dataclass(frozen=True)
class RequestFormat:
    route: Route
    model: str
    tokenizer: BenchTokenizer
    stream: bool = True
    ignore_eos: bool = True
    temperature: float = 0.0
    top_p: float = 1.0
    return_logprob: bool = False
    apply_chat_template: bool = False
    tokenize_prompt: bool = False
    cumulative_text: bool = True  # On /generate, unless the server was started to stream deltas.
    extra_body: dict[str, Any] = field(default_factory=dict)

    def prompt(self, conversation: BenchConversation, later: Sequence[str] = ()) -> Prompt:
        """As the route takes it. `later` holds answers and questions in turn."""
        if not isinstance(first := conversation.prompt, str):
            return first
        turns = first, *later
        messages: list[Message] = [
            {"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), turns)
        ]
        if conversation.images:
            messages[0]["content"] = [*map(self._image_part, conversation.images), {"type": "text", "text": first}]
        if self.route == "/v1/chat/completions":
            return messages
        text = self.tokenizer.render_chat(messages) if self.apply_chat_template else "".join(turns)
        return self.tokenizer.encode(text, special=not self.apply_chat_template) if self.tokenize_prompt else text

    def _image_part(self, url: str) -> dict[str, Any]:
        """For /generate, the chat template writes a placeholder here, and the image goes beside the text."""
        return {"type": "image"} if self.route == "/generate" else {"type": "image_url", "image_url": {"url": url}}

    def body(self, prompt: Prompt, conversation: BenchConversation) -> bytes:
        output_tokens, adapter = conversation.output_tokens, conversation.adapter
        body: dict[str, Any] = {"lora_path": adapter} if adapter else {}
        if self.route == "/v1/embeddings":
            body |= {"model": adapter or self.model, "input": prompt}
            return msgspec.json.encode(body | self.extra_body)
        sampling: dict[str, Any] = {"temperature": self.temperature, "top_p": self.top_p}
        if self.ignore_eos:
            sampling["ignore_eos"] = True
        body["stream"] = self.stream
        if self.route == "/generate":
            sampling |= {"max_new_tokens": output_tokens, **self.extra_body.get("sampling_params", {})}
            body |= {"text" if isinstance(prompt, str) else "input_ids": prompt, "return_logprob": self.return_logprob}
            body |= {"image_data": conversation.images} if conversation.images else {}
            return msgspec.json.encode(body | self.extra_body | {"sampling_params": sampling})
        body |= {"model": adapter or self.model, **sampling}
        if self.route == "/v1/completions":
            body |= {"prompt": prompt, "max_tokens": output_tokens}
        else:
            body |= {"messages": prompt, "max_completion_tokens": output_tokens}
        if self.return_logprob:
            body["logprobs"] = 0 if self.route == "/v1/completions" else True
        if self.stream:
            body["stream_options"] = {"include_usage": True}
        return msgspec.json.encode({key: value for key, value in (body | self.extra_body).items() if value is not None})

    def parse(self, data: bytes) -> Chunk:
        """Raises ReplyError, or msgspec's DecodeError."""
        if self.route == "/v1/embeddings":
            return _parse_embeddings(data)
        return _parse_native(data) if self.route == "/generate" else _parse_openai(data)


class _Content(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Content | None = None
    message: _Content | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _OpenAIReply(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _EmbeddingsReply(msgspec.Struct):
    data: list[msgspec.Raw] = []  # Left unread, to spare the cores.
    usage: _Usage | None = None


class _MetaInfo(msgspec.Struct):
    finish_reason: dict[str, Any] | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None


class _NativeReply(msgspec.Struct):
    text: str | None = None
    meta_info: _MetaInfo | None = None
    error: Any = None


_decode_openai = msgspec.json.Decoder(_OpenAIReply).decode
_decode_native = msgspec.json.Decoder(_NativeReply).decode
_NO_USAGE = _Usage()


def _parse_openai(data: bytes) -> Chunk:
    reply = _decode_openai(data)
    if reply.error or (reply.choices is None and reply.usage is None):
        raise ReplyError(error_message(data))
    text, finished = "", False
    for choice in reply.choices or ():
        if choice.finish_reason in ("abort", "error"):
            raise ReplyError(f"the server ended the request with finish_reason {choice.finish_reason}")
        finished |= bool(choice.finish_reason)
        text += choice.text or ""
        if part := choice.delta or choice.message:
            text += (part.reasoning_content or part.reasoning or "") + (part.content or "")
    usage = reply.usage or _NO_USAGE
    cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    return Chunk(text, finished, usage.prompt_tokens, usage.completion_tokens, cached_tokens)


def _parse_embeddings(data: bytes) -> Chunk:
    if not (reply := msgspec.json.decode(data, type=_EmbeddingsReply)).data:
        raise ReplyError(error_message(data))
    return Chunk("", True, (reply.usage or _NO_USAGE).prompt_tokens, 0, None)


def _parse_native(data: bytes) -> Chunk:
    reply = _decode_native(data)
    if reply.error or (meta := reply.meta_info) is None:
        raise ReplyError(error_message(data))
    if meta.finish_reason and meta.finish_reason.get("type") == "abort":
        raise ReplyError(f"the server aborted the request: {meta.finish_reason.get('message')}")
    finished = meta.finish_reason is not None
    return Chunk(reply.text or "", finished, meta.prompt_tokens, meta.completion_tokens, meta.cached_tokens)


def error_message(body: bytes) -> str:
    """The message inside any of the usual error bodies, else the start of the body."""
    try:
        error = msgspec.json.decode(body)
    except ValueError:
        error = body.decode(errors="replace")
    for key in ("error", "message"):
        if isinstance(error, dict) and error.get(key):
            error = error[key]
    return " ".join(str(error).split())[:300]
