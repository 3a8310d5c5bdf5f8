"""The fields that these routes share, and their translation."""

import time
import uuid
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import msgspec
from starlette.requests import Request

from ledgerserve.frontend import limits
from ledgerserve.frontend.body import refuse_unsupported
from ledgerserve.frontend.fields import cache_namespace, pinned_rank, split_prompts
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.frontend.generation import Generation
from ledgerserve.frontend.labels import LabelLogprobs
from ledgerserve.frontend.pooling.request import Input, PoolRequest, PoolResult, TokenIds
from ledgerserve.frontend.quota import current_account
from ledgerserve.protocol.errors import RequestError
from ledgerserve.server.wire import Json, read_body

Result = PoolResult | LabelLogprobs


class TextItem(msgspec.Struct):
    text: str | None = None
    image: limits.Unsupported = None
    video: limits.Unsupported = None


Inputs = str | list[str | limits.TokenId | list[limits.TokenId] | TextItem]


class RetrievalFields(msgspec.Struct, kw_only=True):
    model: limits.Label | None = None
    truncate_prompt_tokens: limits.CountOrAll | None = None
    truncation_side: Literal["left", "right"] | None = None
    prompt_name: limits.Label | None = None
    add_special_tokens: bool | None = None
    rid: limits.Label | list[limits.Label] | None = None
    priority: limits.Priority | None = None
    cache_salt: limits.Label | None = None
    extra_key: limits.Label | None = None
    routed_dp_rank: limits.Count | None = None
    data_parallel_rank: limits.Count | None = None
    lora_path: limits.LoraPath | None = None
    embed_overrides: limits.Unsupported = None
    embed_override_token_id: limits.Unsupported = None
    return_pooled_hidden_states: limits.Unsupported = None
    chat_template: limits.Unsupported = None
    chat_template_kwargs: limits.Unsupported = None
    truncate: limits.Unsupported = None

    most_prompts = limits.MAX_SEQUENCES

    def pool_request(self, inputs: Sequence[Input], param: str, dimensions: int | None = None) -> PoolRequest:
        dp_rank, its_name = pinned_rank(self.routed_dp_rank, self.data_parallel_rank)
        return PoolRequest(
            inputs=inputs,
            dimensions=dimensions,
            truncate=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side or "right",
            prompt_name=self.prompt_name,
            rids=self._rids(len(inputs)),
            priority=self.priority,
            dp_rank=dp_rank,
            cache_salt=cache_namespace(self.cache_salt, self.extra_key),
            model=self.model,
            lora_path=self.lora_path,
            names={"inputs": param, "truncate": "truncate_prompt_tokens", "types": "token_type_ids"} | its_name,
        )

    def generations(
        self, prompts: Sequence[str | Sequence[int]], labels: Sequence[Sequence[int]], param: str, **fields: Any
    ) -> list[Generation]:
        """For a model that generates, with the labels of each prompt."""
        self.refuse("a model that generates", "truncate_prompt_tokens", "prompt_name")
        dp_rank, its_name = pinned_rank(self.routed_dp_rank, self.data_parallel_rank)
        names = {"prompt": param, "token_ids_logprob": "label_token_ids"} | its_name
        salt = cache_namespace(self.cache_salt, self.extra_key)
        fields |= {"priority": self.priority, "dp_rank": dp_rank, "cache_salt": salt, "names": names}
        fields |= {"model": self.model, "lora_path": self.lora_path}
        each = zip(prompts, labels, self._rids(len(prompts)), strict=True)
        return [Generation(prompt=prompt, token_ids_logprob=own, rid=rid, **fields) for prompt, own, rid in each]

    def refuse(self, case: str, *names: str) -> None:
        """Fields that only other cases can honour."""
        for name in names:
            if getattr(self, name) is not None:
                raise RequestError(f"`{name}` is not supported with {case}. Leave it out.", name)

    def envelope(self, frontend: Frontend, results: Sequence[Result]) -> Json:
        tokens = sum(result.prompt_tokens for result in results)
        return {
            "id": results[0].rid if results else uuid.uuid4().hex,
            "created": int(time.time()),
            "model": self.model or frontend.config.model_name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }

    def _rids(self, count: int) -> list[str]:
        if not isinstance(self.rid, list):
            return [self.rid or uuid.uuid4().hex] * count
        if len(self.rid) != count:
            raise RequestError(f"`rid` has {len(self.rid)} values for {count} inputs. Give one, or one each.", "rid")
        return self.rid


T = TypeVar("T", bound=RetrievalFields)


async def read_fields(request: Request, kind: type[T]) -> T:
    body = await read_body(request, kind)
    if body.truncate:
        raise RequestError("`truncate` is not supported. Send `truncate_prompt_tokens`: -1 instead.", "truncate")
    refuse_unsupported(body, add_special_tokens=body.add_special_tokens is False)
    return body


def inputs_of(given: Inputs, param: str) -> list[Input]:
    items: Sequence[Any] = split_prompts(given, param)  # type: ignore[arg-type]
    if isinstance(items[0], Sequence) and not isinstance(items[0], str):
        return list(map(TokenIds, items))
    texts = [text_of(item, param) for item in items]
    for index, text in enumerate(texts):
        if not text or text.isspace():
            raise RequestError(f"Input {index} of `{param}` is empty or blank. Give it some text.", param)
    return [*texts]


def text_of(item: str | TextItem, param: str) -> str:
    if isinstance(item, str):
        return item
    refuse_unsupported(item, f"{param}.")
    if item.text is None:
        raise RequestError(f"Each object in `{param}` needs a `text`.", param)
    return item.text


def reserve_repeats(repeated: int, count: int, param: str) -> None:
    """For `count` inputs that each get a copy of the query, which makes `repeated` characters or token ids."""
    if count > limits.MAX_SEQUENCES:
        raise RequestError(f"`{param}` holds {count} inputs. Give at most {limits.MAX_SEQUENCES}.", param)
    if repeated > limits.MAX_REQUEST_VALUES:
        raise RequestError(
            f"Repeated for each of the {count} `{param}`, the query comes to more than {limits.MAX_REQUEST_VALUES} "
            "characters or token ids. Shorten it, or split the request.",
            param,
        )
    current_account().input.reserve(4 * repeated)


def meta_info(result: Result) -> Json:
    return {"id": result.rid, "prompt_tokens": result.prompt_tokens, "cached_tokens": result.cached_tokens}
