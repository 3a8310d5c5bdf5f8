"""The body fields that SGLang's and OpenAI's routes share, and their translation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import msgspec

from ledgerserve.frontend import limits
from ledgerserve.frontend.generation import Bootstrap, Generation
from ledgerserve.frontend.grammar.builder import OutputFormat
from ledgerserve.protocol.errors import RequestError

# A body's field that is named as one of `Generation` means the same, in every dialect. These three do not.
_SHARED = {field.name for field in dataclasses.fields(Generation)} - {"prompt", "logprobs", "top_logprobs"}


class BootstrapFields(msgspec.Struct, kw_only=True):
    """Only a prefill or a decode server reads these."""

    bootstrap_host: limits.Hosts | None = None
    bootstrap_port: limits.Ports | None = None
    bootstrap_room: limits.Rooms | None = None
    disagg_prefill_dp_rank: limits.Count | None = None


class SamplingFields(msgspec.Struct, kw_only=True):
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
    custom_params: limits.Unsupported = None

    def output_format(self, *others: OutputFormat | None, within: str = "") -> OutputFormat | None:
        """The one format that is asked for, here or in `others`."""
        asked = [other for other in others if other is not None]
        if self.regex:
            asked.append(OutputFormat("regex", self.regex, within + "regex"))
        if self.ebnf:
            asked.append(OutputFormat("ebnf", self.ebnf, within + "ebnf"))
        if len(asked) > 1:
            first, second = asked[0].param, asked[1].param
            raise RequestError(f"`{first}` and `{second}` both constrain the output. Give only one.", second)
        return asked[0] if asked else None


def generation_of(body: msgspec.Struct) -> Generation:
    """With the fields that need no translation, and no prompt yet."""
    given = {name: value for name, value in msgspec.structs.asdict(body).items() if value is not None}
    return Generation(prompt="", bootstrap=bootstrap_of(body), **{name: given[name] for name in given.keys() & _SHARED})


def bootstrap_of(body: msgspec.Struct) -> Bootstrap:
    """A struct takes fields from one base only, so some bodies repeat those of `BootstrapFields`."""
    return Bootstrap(*(getattr(body, name, None) for name in BootstrapFields.__struct_fields__))


def schema_format(schema: str | dict[str, Any] | None, param: str) -> OutputFormat | None:
    return None if schema is None or schema == "" else OutputFormat("json_schema", schema, param)


def cache_namespace(cache_salt: str | None, extra_key: str | None) -> str | None:
    """Requests share a cached prefix only if both fields agree."""
    return f"{cache_salt or ''}\0{extra_key}\0{len(extra_key)}" if extra_key else cache_salt


def pinned_rank(routed_dp_rank: int | None, data_parallel_rank: int | None) -> tuple[int | None, dict[str, str]]:
    """`Generation.dp_rank`, and its name. The second field is the older spelling of the first."""
    if routed_dp_rank is None:
        return data_parallel_rank, {"dp_rank": "data_parallel_rank"}
    return routed_dp_rank, {"dp_rank": "routed_dp_rank"}


def split_prompts(prompt: str | Sequence[str | int | list[int]], param: str) -> list[str | list[int]]:
    """A text, a list of token ids, or a list of either."""
    if isinstance(prompt, str):
        return [prompt]
    if not prompt:
        raise RequestError(f"`{param}` is empty. Give at least one token.", param)
    kinds = set(map(type, prompt))
    if len(kinds) > 1:
        raise RequestError(f"`{param}` mixes texts, token ids and lists of token ids. Give one kind.", param)
    items: Any = prompt
    return [items] if kinds == {int} else list(items)
