"""What OpenAI's completions and chat completions have in common."""

import time
import uuid
from collections.abc import Callable

import msgspec
from starlette.responses import Response

from ledgerserve.frontend import limits
from ledgerserve.frontend.fields import TopLevelFields, cache_namespace, generation_of, pinned_rank
from ledgerserve.frontend.foreign_fields import ResponseFormat
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.generation import Delta, Generation
from ledgerserve.frontend.grammar.builder import OutputFormat
from ledgerserve.frontend.stream import Stream
from ledgerserve.server.delta_stream import DeltaStream
from ledgerserve.server.wire import DONE, Json, json_response, sse


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIFields(TopLevelFields, kw_only=True):
    max_tokens: limits.Count | None = None
    max_completion_tokens: limits.Count | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    rid: limits.Label | None = None
    extra_key: limits.Label | None = None
    routed_dp_rank: limits.Count | None = None
    data_parallel_rank: limits.Count | None = None
    return_cached_tokens_details: bool | None = None
    return_routed_experts: bool | None = None
    routed_experts_start_len: limits.Count | None = None
    custom_logit_processor: limits.Unsupported = None
    return_hidden_states: limits.Unsupported = None

    def openai_generation(self, id_prefix: str, prompt_name: str, default_max_tokens: int | None = None) -> Generation:
        """All but the prompt, the grammar and the logprobs."""
        dp_rank, its_name = pinned_rank(self.routed_dp_rank, self.data_parallel_rank)
        newer = self.max_completion_tokens is not None
        generation = generation_of(self, self.max_completion_tokens if newer else self.max_tokens, default_max_tokens)
        generation.rid, generation.dp_rank = self.rid or id_prefix + uuid.uuid4().hex, dp_rank
        generation.cache_salt = cache_namespace(self.cache_salt, self.extra_key)
        generation.experts_from = (self.routed_experts_start_len or 0) if self.return_routed_experts else None
        limit_name = "max_completion_tokens" if newer else "max_tokens"
        generation.names = {"prompt": prompt_name, "max_tokens": limit_name} | its_name
        return generation

    def asked_format(self) -> OutputFormat | None:
        return self.one_format(self.response_format.output_format() if self.response_format else None)


class Envelope:
    """Wraps a route's choices in OpenAI's envelope, whole or as a stream of chunks."""

    def __init__(
        self, frontend: Frontend, body: OpenAIFields, stream: Stream, reasoning_tokens: Callable[[], int] = lambda: 0
    ) -> None:
        self._frontend, self._stream, self._reasoning_tokens = frontend, stream, reasoning_tokens
        self._options, self._shows_cache = body.stream_options or StreamOptions(), body.return_cached_tokens_details
        self._ends_with_usage = self._options.include_usage or frontend.config.stream_response_default_include_usage
        self._head = {
            "id": stream.prompts[0].rid,
            "created": int(time.time()),
            "model": body.model or frontend.config.model_name,
        }

    async def whole(self, kind: str, choice_of: Callable[[Delta], Json]) -> Response:
        deltas = await self._stream.collect()

        def render() -> Response:
            choices = [choice_of(delta) for delta in deltas]
            versions = self._stream.choices[0].weight_versions
            version = versions[-1][1] if versions else self._frontend.controller.status().weight_version
            tail = {"usage": self._usage(), "metadata": {"weight_version": version}}
            return json_response({"object": kind, **self._head, "choices": choices, **tail, **self._extension()})

        usage = self._stream.usage
        size = sum(delta.logprob_count() for delta in deltas) + (usage.prompt_tokens + usage.completion_tokens) // 4
        return await self._frontend.run_sized(size, render)

    def streamed(self, kind: str, choices_of: Callable[[Delta], list[Json]]) -> Response:
        """Each choice that `choices_of` returns is sent as a chunk of its own."""
        head, options = {"object": kind, **self._head}, self._options
        chunk: Json = {**head, "choices": [], **({"usage": None} if self._ends_with_usage else {})}

        def write(delta: Delta) -> bytes:
            choices, events = choices_of(delta), b""
            if options.continuous_usage_stats:
                chunk["usage"] = self._usage()
            for choice in choices:
                chunk["choices"] = (choice,)
                events += sse(chunk)
            return events

        def last() -> bytes:
            tails = self._extension(), {"usage": self._usage()} if self._ends_with_usage else {}
            return b"".join(sse({**head, "choices": [], **tail}) for tail in tails if tail) + DONE

        return DeltaStream(self._frontend, self._stream, write, last=last)

    def _extension(self) -> Json:
        extension: Json = {}
        if self._shows_cache:
            extension["cached_tokens_details"] = self._stream.cache_sources(self._frontend.config)
        if (first := self._stream.choices[0]).prompt.request.experts_from is not None:
            extension["routed_experts"] = first.routed_experts()
        return {"sglext": extension} if extension else {}

    def _usage(self) -> Json:
        usage, reasoning_tokens = self._stream.usage, self._reasoning_tokens()
        counts: Json = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "reasoning_tokens": reasoning_tokens,
        }
        if reasoning_tokens:
            counts["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return counts
