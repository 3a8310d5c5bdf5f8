"""Reads a checkpoint's config.json, and checks it. Both processes do so at start, so it imports nothing heavy."""

import contextlib
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ledgerserve.architectures.family import Family, families
from ledgerserve.architectures.files import (
    OVERRIDE,
    architecture_names,
    convert,
    read_config,
    read_json_object,
)
from ledgerserve.architectures.gguf.config import gguf_config, gguf_scheme
from ledgerserve.architectures.gguf.header import read_header
from ledgerserve.architectures.gguf.names import is_gguf
from ledgerserve.architectures.gguf.tensors import gguf_spec
from ledgerserve.architectures.mtp import OTHER_DRAFTER, check_index
from ledgerserve.architectures.pooling.reader import GENERATES, OWN_HEADS, encoder_family, pools, with_pooling
from ledgerserve.architectures.rope import Rope
from ledgerserve.architectures.scheme_reader import read_scheme
from ledgerserve.architectures.spec import DType, ModelSpec
from ledgerserve.architectures.transformers_config import FORMER_FALLBACKS, Fallback, causal_architecture
from ledgerserve.architectures.wrappers import text_model, text_type, wrapper_of
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

_DTYPES: dict[str, DType] = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
    "float64": "float32",
    "double": "float32",
}
_CAUSAL_IN_TEXT = None, False, "vision"  # Values of `use_bidirectional_attention`.
# Parts of the names in `architectures`.
_OTHER_TASK = re.compile(
    "Classif|Reward|Regression|Scor(e|ing)|Critic|Rank|Rerank|Retriev|Embedding|Encoder|Bi(directional|Model)"
    "|QuestionAnswering|MaskedLM|MultipleChoice|NextSentence|ForDecision"
)


def read_model_spec(folder: Path, config: Config) -> ModelSpec:
    """Raises ConfigError for a model that we cannot run, or would run wrongly."""
    saved, overrides = map(text_model, _sources(folder, config))
    raw = saved | overrides
    _refuse_known_lacks(raw)
    scheme = gguf_scheme(read_header(folder), config) if is_gguf(folder) else read_scheme(folder, raw)
    family, rope = read_family(folder, config)
    spec = replace(family.spec(rope), scheme=scheme)
    if pools(raw, config):
        spec = with_pooling(spec, family, folder, raw)
    elif config.uses_mtp_head:
        _check_mtp_head(family, config)
        spec = replace(spec, mtp_layer=family.mtp_layer(rope))
        check_index(folder, spec.tensor_names)
    spec = gguf_spec(read_header(folder), spec) if is_gguf(folder) else spec
    if scheme and spec.implementation == "transformers":
        other = "drop --model-impl transformers" if config.model_impl == "transformers" else "another architecture"
        raise ConfigError(
            f"This checkpoint is quantized as {scheme}, and {spec.architecture} runs on transformers' code, "
            f"where only floats are read. Try the unquantized model, or {other}."
        )
    if wrapper := wrapper_of(raw):
        spec = replace(spec, architecture=wrapper.architecture, model_type=raw["model_type"])
    context, of_context = _context_length(spec.context_length, rope, config.context_length)
    if spec.pooling:
        context = config.context_length or min(context, spec.pooling.longest_input or context)
        spec = replace(spec, architecture=next(iter(architecture_names(raw)), spec.architecture))
    dtype, of_dtype = _fitting_dtype(_dtype(config, spec, overrides, saved), family, config)
    return replace(
        spec,
        warnings=(*spec.warnings, *_own_code_warning(raw, spec.architecture), *of_context, *of_dtype),
        context_length=context,
        eos_token_ids=_eos_token_ids(folder, raw, family.vocab_size),
        dtype=dtype,
    )


def read_family(folder: Path, config: Config) -> tuple[Family, Rope]:
    given = _sources(folder, config)
    saved, overrides = map(text_model, given)
    raw = saved | overrides
    _refuse_variants(raw, pooled=pools(raw, config))

    def checked(family: Family) -> tuple[Family, Rope]:
        family.check()
        return family, family.rope([saved, overrides]).for_context(config.context_length)

    if pools(raw, config):
        return checked(_pooling_family(raw, config))
    try:
        if family := _native_family(raw, config):
            return checked(family)
    except ConfigError as refusal:
        could_before = raw.get("model_type") in FORMER_FALLBACKS and not (is_gguf(folder) or read_scheme(folder, raw))
        if config.model_impl == "auto" and could_before:
            with contextlib.suppress(ConfigError):
                fallback = Fallback.from_transformers(given[0] | given[1], folder, config)
                why = f"Our own code for {fallback.architecture} refuses this config.json: {refusal}"
                return checked(replace(fallback, warnings=(*fallback.warnings, why)))
        raise
    return checked(Fallback.from_transformers(given[0] | given[1], folder, config))


def _sources(folder: Path, config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    if is_gguf(folder):
        if config.model_impl == "transformers":
            raise ConfigError(f"--model-impl transformers cannot go with the GGUF file {folder}. Drop it.")
        return gguf_config(read_header(folder)), config.json_model_override_args or {}
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise ConfigError(f"{folder} holds an adapter, not a model. Load it with --lora-paths or /load_lora_adapter.")
    return read_config(folder), config.json_model_override_args or {}


def _pooling_family(raw: dict[str, Any], config: Config) -> Family:
    if config.model_impl == "transformers":
        raise ConfigError("--model-impl transformers cannot go with a model that embeds or classifies. Drop it.")
    if family := encoder_family(raw) or _native_family(raw, config):
        return family
    raise ConfigError(
        f"The architecture {', '.join(architecture_names(raw)) or raw.get('model_type')} is not supported for "
        "embedding or classifying. Choose BERT, RoBERTa, XLM-RoBERTa, or a decoder of a family that we run natively."
    )


def _native_family(raw: dict[str, Any], config: Config) -> Family | None:
    """As in transformers, `model_type` decides. The names decide for a type that it lacks."""
    names, model_type = architecture_names(raw), text_type(raw)
    if config.model_impl == "transformers":
        return None
    typed = [name for name, family in families().items() if family.model_types[name] == model_type]
    named = [name for name in families() if name in names]
    if typed:
        family = families()[typed[0]]
        return family.read(next((name for name in named if name in family.model_types), typed[0]), raw)
    if wrapper := wrapper_of(raw):
        raise ConfigError(
            f"The architecture {wrapper.architecture} is not supported with a text model of the type {model_type}. "
            "Choose another model."
        )
    # Ministral is transformers' name for a Mistral with `layer_types`.
    by_name = config.model_impl != "auto" or model_type in (None, "ministral")
    if named and (by_name or not causal_architecture(str(model_type))):
        return families()[named[0]].read(named[0], raw)
    if config.model_impl == "auto":
        return None
    found = ", ".join(names) or model_type or "(none named in config.json)"
    raise ConfigError(
        f"--model-impl {config.model_impl} does not have the architecture {found}. "
        f"Drop it, or choose a model of {', '.join(families())}."
    )


def _refuse_known_lacks(raw: dict[str, Any]) -> None:
    """First of all, or a lesser reason would be given, such as the checkpoint's quantization."""
    if raw.get("model_type") == "deepseek_v4":
        raise ConfigError(
            "DeepSeek V4 is not supported: we lack its pooled KV, its several residual streams and its routing by "
            "token id. Choose DeepSeek V3.2 or earlier."
        )


def _refuse_variants(raw: dict[str, Any], *, pooled: bool) -> None:
    # Transformers would put a head on these that was never trained to write, and say nothing if it is tied.
    if (names := architecture_names(raw)) and all(
        _OTHER_TASK.search(OWN_HEADS.sub("", name) if pooled else name) and not GENERATES.search(name) for name in names
    ):
        raise ConfigError(
            f"The architecture {', '.join(names)} is not supported: it scores, classifies or embeds text, and does "
            "not generate it. Choose a causal language model, a base model that embeds, or a sequence classifier."
        )
    if raw.get("use_bidirectional_attention") not in _CAUSAL_IN_TEXT:
        raise ConfigError("This family is not supported where it attends in both directions. Choose a causal model.")
    if raw.get("is_causal") is False and not pooled:
        raise ConfigError(
            "This model attends in both directions, so it cannot generate text. Give --is-embedding, or choose a "
            "causal model."
        )
    if raw.get("rope_interleaved"):
        raise ConfigError("`rope_interleaved` is not supported. Choose a checkpoint in transformers' own layout.")


def _check_mtp_head(family: Family, config: Config) -> None:
    needs = f"--speculative-algorithm {config.speculative_algorithm} needs the model's own MTP head"
    if family.mtp_layout is None:
        raise ConfigError(
            f"{needs}, and none is supported for {family.architecture}. "
            "Give NGRAM, or STANDALONE or EAGLE3 with a --speculative-draft-model-path."
        )
    if not family.num_nextn_predict_layers:
        raise ConfigError(f"{needs}, and this checkpoint declares no layer for one. {OTHER_DRAFTER}")


def _own_code_warning(raw: dict[str, Any], architecture: str) -> tuple[str, ...]:
    names = architecture_names(raw)
    if not (raw.get("auto_map") and names) or architecture in names:
        return ()
    return (
        f"The model's own code for {names[0]} is not run. It runs as {architecture}, which may differ. "
        "For its own, give --trust-remote-code and --model-impl transformers.",
    )


def _context_length(limit: int, rope: Rope, asked: int | None) -> tuple[int, list[str]]:
    """Also gives warnings."""
    # Dynamic scaling starts beyond the limit, where it would change the keys that are already cached.
    if rope.rope_type == "yarn":
        limit = max(limit, min(int(rope.original_max_position_embeddings * rope.factor), 2**31 - 1))
    if asked is not None and asked > limit:
        extend = f", or extend the model with a yarn `rope_scaling` in {OVERRIDE}" * (rope.partial_rotary_factor > 0)
        raise ConfigError(
            f"--context-length {asked} is above the model's {limit} tokens. Give {limit} or less{extend}."
        )
    if rope.rope_type != "longrope" or (original := rope.original_max_position_embeddings) >= limit:
        return asked or limit, []
    if rope.long:
        warning = f"Longrope's long factors hold at all positions. Up to {original} tokens, the short ones are better."
    else:
        warning = (
            f"The context is {original} tokens, with longrope's short factors. "
            f"A --context-length of up to {limit} takes the long ones, at all positions."
        )
    return asked or original, [warning] * (rope.long or asked is None)


def _eos_token_ids(folder: Path, raw: dict[str, Any], vocab_size: int) -> tuple[int, ...]:
    path = folder / "generation_config.json"
    found: list[int] = []
    for source in (raw, read_json_object(path) if path.exists() else {}):
        value = source.get("eos_token_id")
        if value is not None:
            found += convert(value if isinstance(value, list) else [value], list[int], "`eos_token_id`")
    # An id outside the vocabulary is never sampled, and must not be used as an index.
    return tuple(token for token in dict.fromkeys(found) if 0 <= token < vocab_size)


def _fitting_dtype(dtype: DType, family: Family, config: Config) -> tuple[DType, list[str]]:
    """Also gives warnings. On a CPU, activations are always float32."""
    if dtype != "float16" or family.fits_float16:
        return dtype, []
    if config.dtype == "auto":
        return "bfloat16", []
    return dtype, [f"On a GPU, {family.architecture} overflows float16 and requests fail. Give --dtype bfloat16 there."]


def _dtype(config: Config, spec: ModelSpec, *sources: dict[str, Any]) -> DType:
    named = [source[key] for source in sources for key in ("dtype", "torch_dtype") if source.get(key)]
    usual = "bfloat16" if spec.scheme else "float32"  # gpt-oss and MiniMax-M2 name none.
    name = config.dtype if config.dtype != "auto" else str(named[0] if named else usual)
    if name not in _DTYPES:
        raise ConfigError(f"The checkpoint's type {name} is not supported. Give --dtype bfloat16, float16 or float32.")
    # Rounded weights go with 16-bit KV, so with --quantization a float32 checkpoint is no reason to refuse.
    # Encoders are all saved in float32, and hardly differ in 16 bits, at twice the speed.
    narrows = config.dtype == "auto" and name == "float32" and (spec.rounding(config) or spec.encoder)
    return "float16" if narrows else _DTYPES[name]
