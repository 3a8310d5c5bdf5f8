"""SGLang's /generate. `start` needs no HTTP, so `Engine` speaks this dialect too."""

import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Annotated, Any

import msgspec

from ledgerserve.controller.gauges import accept_length
from ledgerserve.frontend import limits
from ledgerserve.frontend.body import refuse_unsupported
from ledgerserve.frontend.chat.translation import ImageUrl
from ledgerserve.frontend.fields import (
    BootstrapFields,
    SamplingFields,
    bootstrap_of,
    cache_namespace,
    generation_of,
    pinned_rank,
    split_prompts,
)
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.generation import Delta, Finish, Generation, Score
from ledgerserve.frontend.grammar.builder import output_grammar
from ledgerserve.frontend.images.marks import ImageSource
from ledgerserve.frontend.quota import current_account
from ledgerserve.frontend.stream import WRITTEN_LOGPROB_BYTES, Choice, Stream, cache_sources
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.rows import Rows

Json = dict[str, Any]
StartLength = Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]

DEFAULT_MAX_NEW_TOKENS = 128

_WITHIN = "sampling_params."
_NAMES = {name: _WITHIN + name for name in SamplingFields.__struct_fields__} | {
    "max_tokens": _WITHIN + "max_new_tokens",
    "min_tokens": _WITHIN + "min_new_tokens",
    "seed": _WITHIN + "sampling_seed",
}


class SamplingParams(SamplingFields, kw_only=True):
    # Left out, it is 128. Null, as in SGLang, is whatever fits.
    max_new_tokens: limits.Count | msgspec.UnsetType | None = msgspec.UNSET
    min_new_tokens: limits.Count | None = None
    sampling_seed: limits.Seed | None = None
    stream_interval: Annotated[int, msgspec.Meta(ge=1, le=128)] | None = None
    beam_width: limits.Count | None = None
    max_tokens: limits.Unsupported = None
    min_tokens: limits.Unsupported = None
    seed: limits.Unsupported = None


class GenerateRequest(BootstrapFields, kw_only=True):
    """Give `text` or `input_ids`. With a list of prompts, a field that takes a list may have one value for each."""

    text: str | list[str] | None = None
    input_ids: list[limits.TokenId | list[limits.TokenId]] | None = None
    sampling_params: SamplingParams | list[SamplingParams] | None = None
    stream: bool | None = None
    return_logprob: bool | list[bool] | None = None
    logprob_start_len: StartLength | list[StartLength] | None = None
    top_logprobs_num: limits.TopLogprobs | list[limits.TopLogprobs] | None = None
    token_ids_logprob: (
        Annotated[list[limits.TokenId | limits.TokenIds | None], msgspec.Meta(max_length=limits.MAX_LISTED_IDS)] | None
    ) = None
    return_text_in_logprobs: bool | None = None
    return_prompt_token_ids: bool | None = None
    return_routed_experts: bool | None = None
    routed_experts_start_len: limits.Count | None = None
    rid: limits.Label | list[limits.Label] | None = None
    priority: limits.Priority | None = None
    cache_salt: limits.Label | list[limits.Label] | None = None
    extra_key: limits.Label | list[limits.Label] | None = None
    routed_dp_rank: limits.Count | None = None
    data_parallel_rank: limits.Count | None = None
    input_embeds: limits.Unsupported = None
    image_data: str | ImageUrl | list[str | ImageUrl | list[str | ImageUrl] | None] | None = None
    audio_data: limits.Unsupported = None
    video_data: limits.Unsupported = None
    model: limits.Label | None = None
    lora_path: limits.LoraPath | None = None
    session_params: limits.Unsupported = None
    custom_logit_processor: limits.Unsupported = None
    return_hidden_states: limits.Unsupported = None
    return_tokens_as_token_ids: limits.Unsupported = None
    response_format: limits.Unsupported = None
    # Other servers take these here, and we in `sampling_params`.
    regex: limits.Unsupported = None
    ebnf: limits.Unsupported = None
    grammar: limits.Unsupported = None
    json_schema: limits.Unsupported = None
    structured_outputs: limits.Unsupported = None
    guided_json: limits.Unsupported = None
    guided_regex: limits.Unsupported = None
    guided_choice: limits.Unsupported = None
    guided_grammar: limits.Unsupported = None

    id_fields = ("input_ids",)


_MISPLACED = [name for name in GenerateRequest.__struct_fields__ if name in SamplingFields.__struct_fields__]


class Replies:
    """The replies to one request, each `{text, output_ids, meta_info}`."""

    def __init__(self, frontend: Frontend, body: GenerateRequest, stream: Stream, *, batch: bool, began: float) -> None:
        self.stream = stream
        self._frontend = frontend
        self._many = batch or len(stream.choices) > 1
        self._writers = [_ReplyWriter(frontend, body, choice, began) for choice in stream.choices]

    async def whole(self) -> Json | list[Json]:
        """A list for a batch, or for `n` above 1."""
        deltas = await self.stream.collect()
        size = sum(delta.logprob_count() for delta in deltas)
        replies = await self._frontend.run_sized(size, lambda: [self._writers[d.index].write(d) for d in deltas])
        return replies if self._many else replies[0]

    async def __aiter__(self) -> AsyncGenerator[Json, None]:
        """Yields choices as they grow or, if the request is not streaming, as they end."""
        try:
            async for delta in self.stream:
                self.reserve(delta)
                yield await self._frontend.run_sized(delta.logprob_count(), partial(self.write, delta))
        finally:
            self.stream.close()

    def reserve(self, delta: Delta) -> None:
        """For what its writer keeps for every later event. The prompt's logprobs were reserved before."""
        if not self._frontend.config.incremental_streaming_output:
            logprobs = sum(score.logprobs.count for score in delta.scores if score.logprobs) if delta.scores else 0
            self.stream.reserve(WRITTEN_LOGPROB_BYTES * (len(delta.token_ids) + logprobs))

    def write(self, delta: Delta) -> Json:
        reply = self._writers[delta.index].write(delta)
        return reply | {"index": delta.index} if self._many else reply


async def start(frontend: Frontend, body: GenerateRequest) -> Replies:
    began = time.monotonic()
    for name in _MISPLACED:
        if getattr(body, name):
            raise RequestError(f"`{name}` belongs in `sampling_params`. Move it there.", name)
    refuse_unsupported(body)
    given, param = (body.text, "text") if body.input_ids is None else (body.input_ids, "input_ids")
    if given is None or (body.text is not None and body.input_ids is not None):
        raise RequestError("Give either `text` or `input_ids`.", "text")
    prompts = split_prompts(given, param)
    if frontend.bounded:
        limits.check_prompt_count(len(prompts), param)
    generations = await _generations(body, prompts, _NAMES | {"prompt": param})
    if body.image_data:
        images = _images(body, len(prompts), batch=prompts[0] is not given)
        generations = [replace(one, images=own) for one, own in zip(generations, images, strict=True)]
    stream = await frontend.generate(generations, streaming=bool(body.stream))
    return Replies(frontend, body, stream, batch=prompts[0] is not given, began=began)


async def _generations(
    body: GenerateRequest, prompts: Sequence[str | Sequence[int]], names: dict[str, str]
) -> list[Generation]:
    def each(value: object, param: str) -> list[Any]:
        if not isinstance(value, list):
            return [value] * len(prompts)
        if len(value) != len(prompts):
            raise RequestError(f"`{param}` holds {len(value)} values for {len(prompts)} prompts.", param)
        return value

    if isinstance(body.rid, list) and len(set(body.rid)) < len(body.rid):
        raise RequestError("`rid` names two prompts alike. Give each its own id, or one id for all.", "rid")
    if isinstance(body.sampling_params, list):
        sampled = []
        for params in each(body.sampling_params, "sampling_params"):
            sampled.append(await _sampled(params))
            current_account().input.reserve(len(sampled[-1].grammar or ""))  # A small schema can make a large one.
    else:
        sampled = [await _sampled(body.sampling_params or SamplingParams())] * len(prompts)
    rids, salts, keys = each(body.rid, "rid"), each(body.cache_salt, "cache_salt"), each(body.extra_key, "extra_key")
    scored, starts = each(body.return_logprob, "return_logprob"), each(body.logprob_start_len, "logprob_start_len")
    tops, ids = each(body.top_logprobs_num, "top_logprobs_num"), each(_id_lists(body), "token_ids_logprob")
    dp_rank, its_name = pinned_rank(body.routed_dp_rank, body.data_parallel_rank)
    return [
        replace(
            sampled[at],
            prompt=prompt,
            logprobs=bool(scored[at]),
            score_from=starts[at] if scored[at] and starts[at] != -1 else None,
            top_logprobs=(tops[at] or 0) if scored[at] else 0,
            token_ids_logprob=ids[at] if scored[at] else (),
            experts_from=(body.routed_experts_start_len or 0) if body.return_routed_experts else None,
            rid=rids[at],
            priority=body.priority,
            cache_salt=cache_namespace(salts[at], keys[at]),
            model=body.model,
            lora_path=body.lora_path,
            bootstrap=bootstrap_of(body),
            dp_rank=dp_rank,
            names=names | its_name,
        )
        for at, prompt in enumerate(prompts)
    ]


def _images(body: GenerateRequest, prompts: int, *, batch: bool) -> list[list[ImageSource]]:
    """By prompt. In a batch, one image is for all, and a list has an entry for each."""

    def sources(given: object, at: str) -> list[ImageSource]:
        if isinstance(given, list):
            return [source for index, one in enumerate(given) for source in sources(one, f"{at}[{index}]")]
        if isinstance(given, ImageUrl):
            return [given.source(at)]
        return [ImageSource(given, at)] if isinstance(given, str) else []

    if not (batch and isinstance(body.image_data, list)):
        return [sources(body.image_data, "image_data")] * prompts
    if len(body.image_data) != prompts:
        raise RequestError(f"`image_data` holds {len(body.image_data)} values for {prompts} prompts.", "image_data")
    return [sources(own, f"image_data[{at}]") for at, own in enumerate(body.image_data)]


def _id_lists(body: GenerateRequest) -> tuple[int, ...] | list[tuple[int, ...]]:
    given = body.token_ids_logprob or []
    flat = tuple(item for item in given if isinstance(item, int))
    lists = [tuple(item or ()) for item in given if not isinstance(item, int)]
    if flat and lists:
        raise RequestError("`token_ids_logprob` is a list of ids, or one such list a prompt.", "token_ids_logprob")
    return lists or flat


async def _sampled(params: SamplingParams) -> Generation:
    # Ignoring OpenAI's names here would quietly give the wrong length, or output that does not repeat.
    for name, value in (("max_tokens", params.max_tokens), ("min_tokens", params.min_tokens), ("seed", params.seed)):
        if value is not None:
            raise RequestError(f"`{_WITHIN}{name}` is OpenAI's name. Use `{_NAMES[name]}`.", _WITHIN + name)
    params.refuse_unsupported(_WITHIN, beam_width=(params.beam_width or 1) > 1)
    output, limit = params.one_format(within=_WITHIN), params.max_new_tokens
    generation = (
        generation_of(params, None, DEFAULT_MAX_NEW_TOKENS) if limit is msgspec.UNSET else generation_of(params, limit)
    )
    generation.min_tokens = params.min_new_tokens
    generation.seed = params.random_seed if params.sampling_seed is None else params.sampling_seed
    generation.grammar = None if output is None else await output_grammar(output)
    return generation


class _ReplyWriter:
    """Turns one choice's deltas into replies, which hold everything so far unless the server streams increments."""

    def __init__(self, frontend: Frontend, body: GenerateRequest, choice: Choice, began: float) -> None:
        self._body, self._choice, self._prompt, self._began = body, choice, choice.prompt, began
        self._tokenizer, self._config, self._status = frontend.tokenizer, frontend.config, frontend.controller.status
        self._incremental = frontend.config.incremental_streaming_output
        self._text = ""
        self._token_ids: list[int] = []
        self._logprobs: dict[str, Any] = {}
        self._over_http = frontend.bounded

    def write(self, delta: Delta) -> Json:
        if self._incremental:
            self._text, self._token_ids, self._logprobs = "", [], {}
        # New lists each time: a caller in this process may keep the replies.
        self._text, self._token_ids = self._text + delta.text, self._token_ids + delta.token_ids
        versions = self._weight_versions(delta.completion_tokens)
        meta: Json = {
            "id": self._prompt.rid,
            "finish_reason": None if delta.finish is None else _finish_reason(delta.finish, delta.completion_tokens),
            "prompt_tokens": len(self._prompt.tokens),
            "completion_tokens": delta.completion_tokens,
            "reasoning_tokens": 0,
            "cached_tokens": delta.cached_tokens,
            "cached_tokens_details": cache_sources(self._config, [self._choice]),
            "weight_version": versions[-1]["version"],
            "weight_versions": versions,
            "dp_rank": delta.dp_rank,
        }
        if delta.finish is not None:
            meta |= {"num_retractions": delta.finish.retractions, "e2e_latency": time.monotonic() - self._began}
            if self._body.return_routed_experts and (experts := self._choice.routed_experts()) is not None:
                meta["routed_experts"] = experts
            if (acceptance := delta.finish.acceptance).rows:
                meta |= {
                    "spec_verify_ct": acceptance.rows,
                    "spec_accept_length": accept_length(acceptance),
                    "spec_accept_rate": acceptance.accepted / acceptance.proposed,
                }
        if self._prompt.request.logprobs:
            gained = self._columns("input", _blank_first(delta.prompt_scores)) | self._columns("output", delta.scores)
            self._logprobs = (
                {name: self._logprobs[name] + new for name, new in gained.items()} if self._logprobs else gained
            )
            meta |= {**self._logprobs, "output_token_logprobs_length": delta.completion_tokens}
        reply = {"text": self._text, "output_ids": self._token_ids, "meta_info": meta}
        if self._body.return_prompt_token_ids:
            return reply | {"prompt_token_ids": self._prompt.tokens if self._over_http else list(self._prompt.tokens)}
        return reply

    def _weight_versions(self, tokens: int) -> list[Json]:
        """The choice may be ahead of the delta that is being written."""
        changes = [one for one in self._choice.weight_versions if one[0] < tokens]
        changes = changes or [(0, self._status().weight_version)]
        return [
            {"version": version, "start": start, "end": end}
            for (start, version), (end, _) in pairwise([*changes, (tokens, "")])
        ]

    def _columns(self, side: str, scores: list[Score]) -> dict[str, Any]:
        request, entry, column = self._prompt.request, self._entry, partial(self._column, scores)
        columns = {f"{side}_token_logprobs": column(lambda score: entry(score.token_id, score.logprob))}
        if request.top_logprobs:
            columns[f"{side}_top_logprobs"] = column(lambda score: [entry(*pair) for pair in score.top] or None)
        if ids := request.token_ids_logprob:
            columns[f"{side}_token_ids_logprobs"] = column(
                lambda score: list(map(entry, ids, score.of_token_ids)) or None
            )
        return columns

    def _column(self, scores: list[Score], make: Callable[[Score], object]) -> list[Any] | Rows:
        """Only `Engine` gets objects. A stream keeps its rows as text, and a whole reply makes them as it is sent."""
        if not self._over_http:
            return list(map(make, scores))
        return (
            [msgspec.Raw(msgspec.json.encode(make(one))) for one in scores] if self._body.stream else Rows(make, scores)
        )

    def _entry(self, token_id: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        return logprob, token_id, self._tokenizer.token_text(token_id) if self._body.return_text_in_logprobs else None


def _blank_first(scores: list[Score]) -> list[Score]:
    """SGLang gives no logprob for the token at `logprob_start_len`, and its clients sum the rest."""
    return [Score(score.token_id, score.raw) for score in scores[:1]] + scores[1:]


def _finish_reason(finish: Finish, completion_tokens: int) -> Json:
    if finish.reason == "stop":
        return {"type": "stop", "matched": finish.matched}
    if finish.reason == "length":
        return {"type": "length", "length": completion_tokens}
    return {"type": "abort", "message": finish.message or "Aborted.", "status_code": None, "err_type": None}
