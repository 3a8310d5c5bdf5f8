"""The bodies of Ollama's /api/chat and /api/generate, and their translation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from ledgerserve.frontend import limits
from ledgerserve.frontend.body import refuse_unsupported
from ledgerserve.frontend.chat.conversation import Conversation, Message, ToolCall
from ledgerserve.frontend.fields import SamplingFields, generation_of
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.generation import Generation
from ledgerserve.frontend.grammar.builder import OutputFormat, Schema
from ledgerserve.frontend.images.marks import ImageSource
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.model_names import untagged
from ledgerserve.server.openai.chat_body import ChatTool, ChatToolCall

_WITHIN = "options."


class Options(SamplingFields, kw_only=True):
    num_predict: Annotated[int, msgspec.Meta(ge=-2, le=2**31 - 1, description="Below 1, what fits.")] | None = None
    seed: limits.Seed | None = None


_NAMES = {name: _WITHIN + name for name in Options.__struct_fields__} | {"max_tokens": _WITHIN + "num_predict"}


class OllamaFields(msgspec.Struct, kw_only=True):
    model: limits.Label | None = None
    stream: bool | None = None
    format: Literal["", "json"] | Schema | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    options: Options | None = None
    keep_alive: float | limits.Label | None = None
    logprobs: bool | None = None
    top_logprobs: limits.OpenAITopLogprobs | None = None

    @property
    def streams(self) -> bool:
        return self.stream is not False

    def generation(self, frontend: Frontend) -> Generation:
        """All but the prompt and the grammar."""
        options = self.options or Options()
        if options.repeat_last_n == 0:
            options = msgspec.structs.replace(options, repeat_penalty=1.0)
        refuse_unsupported(self)
        options.refuse_unsupported(_WITHIN, n=(options.n or options.n_cmpl or 1) > 1)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        return replace(
            generation_of(options, max(options.num_predict or 0, 0) or None),
            seed=None if options.seed == -1 else options.seed,
            model=self.model and untagged(self.model, [frontend]),
            lowers_max_tokens=True,
            use_model_defaults=True,
            logprobs=bool(self.logprobs),
            top_logprobs=self.top_logprobs or 0,
            names=_NAMES,
        )

    def output_format(self) -> OutputFormat | None:
        own = OutputFormat.json_object("format") if self.format == "json" else None
        if isinstance(self.format, dict):
            own = OutputFormat("json_schema", self.format, "format", strict=False)
        return (self.options or Options()).one_format(own, within=_WITHIN)

    def _conversation(self, messages: list[Message], **fields: Any) -> Conversation:
        thinking, effort = (True, self.think) if isinstance(self.think, str) else (self.think, None)
        return Conversation(
            messages=messages, format=self.output_format(), thinking=thinking, reasoning_effort=effort, **fields
        )


class OllamaMessage(msgspec.Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChatRequest(OllamaFields, kw_only=True):
    messages: list[OllamaMessage] | None = None
    tools: list[ChatTool] | None = None

    def conversation(self) -> Conversation:
        messages = list(_messages(self.messages or ()))
        return self._conversation(
            messages,
            tools=[tool.tool(f"tools[{at}]") for at, tool in enumerate(self.tools or ())],
            continue_final_message=messages[-1].role == "assistant" and not messages[-1].tool_calls,
        )


class OllamaGenerateRequest(OllamaFields, kw_only=True):
    prompt: str | None = None
    system: str | None = None
    images: list[str] | None = None
    raw: bool | None = None
    context: list[limits.TokenId] | None = None
    suffix: limits.Unsupported = None
    template: limits.Unsupported = None

    def conversation(self) -> Conversation:
        opening = [Message("system", self.system)] if self.system else []
        return self._conversation([*opening, Message("user", _after_images(self.prompt, self.images))], param="prompt")


def _messages(messages: Sequence[OllamaMessage]) -> Iterator[Message]:
    """Calls mostly come without ids. Each gets one by its place, and a result answers the first of its name."""
    unanswered: list[ToolCall] = []
    for at, message in enumerate(messages):
        param, answered = f"messages[{at}]", message.tool_call_id or ""
        for field, roles in ("tool_calls", ("assistant",)), ("images", ("user", "tool")):
            if getattr(message, field) and message.role not in roles:
                raise RequestError(f"A {message.role} message cannot have `{param}.{field}`.", f"{param}.{field}")
        given = (call.call(f"{param}.tool_calls[{index}]") for index, call in enumerate(message.tool_calls or ()))
        calls = tuple(replace(call, id=call.id or f"call_{at}_{index}") for index, call in enumerate(given))
        if message.role != "tool":
            unanswered = list(calls)
        elif not answered and (call := next((c for c in unanswered if message.tool_name in (None, c.name)), None)):
            unanswered.remove(call)
            answered = call.id
        content = _after_images(message.content, message.images, f"{param}.")
        yield Message(message.role, content, message.thinking or "", calls, answered, message.tool_name)


def _after_images(text: str | None, images: list[str] | None, within: str = "") -> str:
    sources = (ImageSource(image, f"{within}images[{at}]").as_text() for at, image in enumerate(images or ()))
    return "".join([*sources, text or ""])
