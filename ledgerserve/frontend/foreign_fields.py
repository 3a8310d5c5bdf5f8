"""Other servers' fields that would change a reply. Each is honoured, or refused by its name."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

from ledgerserve.frontend import limits
from ledgerserve.frontend.body import refuse_unsupported
from ledgerserve.frontend.grammar.builder import OutputFormat, Schema
from ledgerserve.frontend.grammar.lark import escape
from ledgerserve.protocol.errors import RequestError

# The values that ask for nothing, where those are not simply the false ones.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "length_penalty": (1,),
    "prompt_logprobs": (),
    "thinking_token_budget": (-1,),
    "thinking_budget_tokens": (-1,),
    "min_keep": (0, 1),
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "t_max_predict_ms": (-1, 0),
}

_LARK_START = re.compile(r"^[\ufeff \t]*[?!]?start[ \t]*:(?!:=)", re.MULTILINE)


class NamedSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(msgspec.Struct):
    """Chat's field, which clients also send to Responses and Messages."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # llama.cpp's place for it.

    def output_format(self) -> OutputFormat | None:
        if self.type == "text":
            return None
        if self.schema and not self.json_schema:
            return OutputFormat("json_schema", self.schema, "response_format")
        if self.type == "json_object":
            return OutputFormat.json_object("response_format")
        param = "response_format.json_schema.schema"
        if self.json_schema is None or self.json_schema.schema is None:
            raise RequestError(f"`{param}` is required when the type is json_schema.", param)
        return OutputFormat("json_schema", self.json_schema.schema, "response_format", bool(self.json_schema.strict))


class StructuredOutputs(msgspec.Struct):
    json: str | Schema | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: limits.Unsupported = None
    whitespace_pattern: limits.Unsupported = None
    disable_any_whitespace: limits.Unsupported = None
    disable_additional_properties: limits.Unsupported = None

    def formats(self, prefix: str) -> Iterator[OutputFormat]:
        refuse_unsupported(self, prefix)
        if self.json is not None and self.json != "":
            yield OutputFormat("json_schema", self.json, prefix + "json")
        if self.regex:
            yield OutputFormat("regex", self.regex, prefix + "regex")
        if self.choice == []:
            raise RequestError(f"`{prefix}choice` is empty. Give at least one text.", prefix + "choice")
        if self.choice:
            yield OutputFormat("regex", "|".join(map(escape, self.choice)), prefix + "choice")
        if self.grammar:
            yield OutputFormat("lark" if _LARK_START.search(self.grammar) else "ebnf", self.grammar, prefix + "grammar")
        if self.json_object:
            yield OutputFormat.json_object(prefix + "json_object")


class ForeignFields(msgspec.Struct, kw_only=True):
    # vLLM's
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_json_object: bool | None = None
    include_stop_str_in_output: bool | None = None
    allowed_token_ids: limits.Unsupported = None
    bad_words: limits.Unsupported = None
    guided_whitespace_pattern: limits.Unsupported = None
    length_penalty: limits.Unsupported = None
    logits_processors: limits.Unsupported = None
    logprob_token_ids: limits.Unsupported = None
    prompt_embeds: limits.Unsupported = None
    prompt_logprobs: limits.Unsupported = None
    repetition_detection: limits.Unsupported = None
    structural_tag: limits.Unsupported = None
    thinking_token_budget: limits.Unsupported = None
    truncate_prompt_tokens: limits.Unsupported = None
    use_beam_search: limits.Unsupported = None
    vllm_xargs: limits.Unsupported = None
    watermarking: limits.Unsupported = None
    # llama.cpp's
    grammar: str | None = None
    n_cmpl: limits.Choices | None = None
    n_predict: limits.CountOrAll | None = None
    repeat_penalty: limits.RepetitionPenalty | None = None
    repeat_last_n: int | None = None
    dry_multiplier: limits.Unsupported = None
    dynatemp_range: limits.Unsupported = None
    grammar_lazy: limits.Unsupported = None
    lora: limits.Unsupported = None
    min_keep: limits.Unsupported = None
    mirostat: limits.Unsupported = None
    n_indent: limits.Unsupported = None
    n_probs: limits.Unsupported = None
    post_sampling_probs: limits.Unsupported = None
    response_fields: limits.Unsupported = None
    samplers: limits.Unsupported = None
    t_max_predict_ms: limits.Unsupported = None
    tfs_z: limits.Unsupported = None
    thinking_budget_tokens: limits.Unsupported = None
    top_n_sigma: limits.Unsupported = None
    typical_p: limits.Unsupported = None
    xtc_probability: limits.Unsupported = None
    # Mistral's, Anthropic's, OpenRouter's and transformers'
    random_seed: limits.Seed | None = None
    stop_sequences: Annotated[list[limits.Stop], msgspec.Meta(max_length=limits.MAX_STOPS)] | None = None
    no_repeat_ngram_size: limits.Unsupported = None
    top_a: limits.Unsupported = None

    def refuse_unsupported(self, within: str = "", /, **instead: object) -> None:
        asked = {
            name: value not in neutral
            for name, neutral in _NEUTRAL.items()
            if (value := getattr(self, name)) is not None
        }
        # Our penalty covers all tokens. Without a penalty, its window does not matter.
        asked["repeat_last_n"] = self.repeat_last_n not in (None, -1) and self.repeat_penalty not in (None, 1)
        refuse_unsupported(self, within, **asked, **instead)

    def foreign_formats(self, within: str) -> Iterator[OutputFormat]:
        guided = StructuredOutputs(
            self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar, self.guided_json_object
        )
        yield from guided.formats(within + "guided_")
        yield from StructuredOutputs(grammar=self.grammar).formats(within)
        if self.structured_outputs:
            yield from self.structured_outputs.formats(within + "structured_outputs.")

    def respelled(self) -> dict[str, Any]:
        """By the names of `Generation`."""
        return {
            "n": self.n_cmpl,
            "seed": self.random_seed,
            "stop": self.stop_sequences,
            "repetition_penalty": self.repeat_penalty,
            "no_stop_trim": self.include_stop_str_in_output,
        }
