"""The body fields that SGLang's and OpenAI's routes share, and their translation."""

import dataclasses
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec

from ledgerserve.frontend import limits
from ledgerserve.frontend.body import Getter, getter_of
from ledgerserve.frontend.foreign_fields import ForeignFields
from ledgerserve.frontend.generation import Bootstrap, Generation
from ledgerserve.frontend.grammar.builder import OutputFormat
from ledgerserve.frontend.unread_ids import UnreadIds
from ledgerserve.protocol.errors import RequestError

# A body's field that is named as one of `Generation` means the same, in every dialect. These do not.
_OWN = {"prompt", "max_tokens", "grammar", "logprobs", "top_logprobs"}
_SHARED = {field.name for field in dataclasses.fields(Generation)} - _OWN


class BootstrapFields(msgspec.Struct, kw_only=True):
    """Only a prefill or a decode server reads these."""

    bootstrap_host: limits.Hosts | None = None
    bootstrap_port: limits.Ports | None = None
    bootstrap_room: limits.Rooms | None = None
    disagg_prefill_dp_rank: limits.Count | None = None


class SamplingFields(ForeignFields, kw_only=True):
    n: limits.Choices | None = None
    temperature: limits.Temperature | None = None
    top_p: limits.TopP | None = None
    top_k: limits.TopK | None = None
    min_p: limits.MinP | None = None
    frequency_penalty: limits.Penalty | None = None
    presence_penalty: limits.Penalty | None = None
    repetition_penalty: limits.RepetitionPenalty | None = None
    logit_bias: limits.LogitBias | None = None
    stop: limits.Stops | None = None
    stop_regex: limits.StopRegexes | None = None
    stop_token_ids: limits.TokenIds | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    regex: str | None = None
    ebnf: str | None = None
    json_schema: str | dict[str, Any] | None = None
    custom_params: limits.Unsupported = None

    def one_format(self, *others: OutputFormat | None, within: str = "") -> OutputFormat | None:
        """The one format that is asked for, here or in `others`."""
        asked = [other for other in others if other is not None]
        if self.json_schema is not None and self.json_schema != "":
            asked.append(OutputFormat("json_schema", self.json_schema, within + "json_schema"))
        if self.regex:
            asked.append(OutputFormat("regex", self.regex, within + "regex"))
        if self.ebnf:
            asked.append(OutputFormat("ebnf", self.ebnf, within + "ebnf"))
        asked += self.foreign_formats(within)
        # Clients that suit several servers send one format in each spelling.
        asked[1:] = [other for other in asked[1:] if (other.kind, other.source) != (asked[0].kind, asked[0].source)]
        if len(asked) > 1:
            first, second = asked[0].param, asked[1].param
            raise RequestError(f"`{first}` and `{second}` both constrain the output. Give only one.", second)
        return asked[0] if asked else None


class TopLevelFields(SamplingFields, kw_only=True):
    """What every route but /generate takes beside its API's own fields."""

    model: limits.Label | None = None
    lora_path: limits.LoraPath | None = None
    min_tokens: limits.Count | None = None
    seed: limits.Seed | None = None
    stream: bool | None = None
    priority: limits.Priority | None = None
    cache_salt: limits.Label | None = None
    bootstrap_host: limits.Hosts | None = None
    bootstrap_port: limits.Ports | None = None
    bootstrap_room: limits.Rooms | None = None
    disagg_prefill_dp_rank: limits.Count | None = None


def generation_of(body: SamplingFields, max_tokens: int | None, default_max_tokens: int | None = None) -> Generation:
    """With the fields that need no translation, and no prompt yet. Our spelling of a field wins over another's."""
    if max_tokens is None and body.n_predict is not None:
        max_tokens, default_max_tokens = None if body.n_predict < 0 else body.n_predict, None
    names, values_of = _shared_fields(type(body))
    fields = *body.respelled().items(), *zip(names, values_of(body), strict=True)
    given = {name: value for name, value in fields if value is not None}
    return Generation(
        prompt="", max_tokens=max_tokens, default_max_tokens=default_max_tokens, bootstrap=bootstrap_of(body), **given
    )


@cache
def _shared_fields(kind: type[SamplingFields]) -> tuple[list[str], Getter]:
    names = [name for name in kind.__struct_fields__ if name in _SHARED]
    return names, getter_of(names)


def bootstrap_of(body: msgspec.Struct) -> Bootstrap:
    """A struct takes fields from one base only, so some bodies repeat those of `BootstrapFields`."""
    return Bootstrap(*(getattr(body, name, None) for name in BootstrapFields.__struct_fields__))


def cache_namespace(cache_salt: str | None, extra_key: str | None) -> str | None:
    """Requests share a cached prefix only if both fields agree."""
    return f"{cache_salt or ''}\0{extra_key}\0{len(extra_key)}" if extra_key else cache_salt


def pinned_rank(routed_dp_rank: int | None, data_parallel_rank: int | None) -> tuple[int | None, dict[str, str]]:
    """`Generation.dp_rank`, and its name. The second field is the older spelling of the first."""
    if routed_dp_rank is None:
        return data_parallel_rank, {"dp_rank": "data_parallel_rank"}
    return routed_dp_rank, {"dp_rank": "routed_dp_rank"}


def split_prompts(prompt: str | Sequence[str | int | Sequence[int]], param: str) -> list[str | Sequence[int]]:
    """A text, a list of token ids, or a list of either."""
    if isinstance(prompt, str | UnreadIds):
        return [prompt]
    if not prompt:
        raise RequestError(f"`{param}` is empty. Give at least one token.", param)
    kinds = set(map(type, prompt))
    if len(kinds) > 1:
        raise RequestError(f"`{param}` mixes texts, token ids and lists of token ids. Give one kind.", param)
    items: Any = prompt
    return [items] if kinds == {int} else list(items)
