"""Whether a model pools, and how."""

import re
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from ledgerserve.architectures.family import Family
from ledgerserve.architectures.files import Count, Size, architecture_names, convert, read_json_object
from ledgerserve.architectures.layers import AttentionSpec, Layer
from ledgerserve.architectures.pooling.bert import ENCODERS, Bert
from ledgerserve.architectures.pooling.modules import MODULES, read_settings, with_modules
from ledgerserve.architectures.pooling.spec import Dense, Pooling
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

# Parts of the names in `architectures`.
GENERATES = re.compile("CausalLM|LMHead|ConditionalGeneration")
OWN_HEADS = re.compile("For(SequenceClassification|MaskedLM)$")  # The first we run, and the second we leave off.
_CLASSIFIER = "ForSequenceClassification"
_SCORE_ACTIVATIONS: dict[str, Literal["identity", "sigmoid"]] = {"Identity": "identity", "Sigmoid": "sigmoid"}


class _Keys(msgspec.Struct):
    """Of config.json."""

    id2label: dict[Count, str] | None = None
    num_labels: Size | None = None
    problem_type: str | None = None
    pad_token_id: int | None = None
    sbert_ce_default_activation_function: str | None = None
    sentence_transformers: dict[str, Any] = {}
    is_matryoshka: bool = False
    matryoshka_dimensions: tuple[Size, ...] | None = None
    is_causal: bool | None = None


def pools(raw: dict[str, Any], config: Config) -> bool:
    return config.is_embedding or _classifies(raw) or _is_encoder(raw)


def encoder_family(raw: dict[str, Any]) -> Bert | None:
    if not _is_encoder(raw):
        return None
    family, architecture = ENCODERS[raw["model_type"]]
    return family.read(architecture, raw)


def with_pooling(spec: ModelSpec, family: Family, folder: Path, raw: dict[str, Any]) -> ModelSpec:
    keys, settings = convert(raw, _Keys), read_settings(folder)
    if _classifies(raw):
        pooling = _classifier(family, keys, settings.activation_fn)
    else:
        # Without any files, a decoder does as under SGLang, and an encoder as under sentence-transformers.
        encodes = isinstance(family, Bert)
        pooling = Pooling(modes=("mean" if encodes else "lasttoken",), width=spec.hidden_size, normalizes=not encodes)
    if (folder / MODULES).exists():
        pooling = with_modules(folder, pooling, spec.hidden_size)
    prompts = {name: text or "" for name, text in settings.prompts.items()}
    pooling = replace(
        pooling,
        longest_input=pooling.longest_input or _tokenizer_limit(folder),
        prompts=prompts,
        default_prompt=prompts.get(settings.default_prompt_name or "", ""),
    )
    if not pooling.labels:
        sizes = keys.matryoshka_dimensions or (() if keys.is_matryoshka else None)
        pooling = replace(pooling, matryoshka=sizes, default_dimensions=settings.truncate_dim)
    if keys.is_causal is False and not spec.encoder:
        spec = replace(spec, layers=tuple(_in_both_directions(layer, spec) for layer in spec.layers))
    if spec.encoder and not any(isinstance(one, Dense) and one.module == "pooler.dense" for one in pooling.stages):
        spec = replace(spec, tensor_names=spec.tensor_names | {r"^(?=pooler\.)": "unused."})
    return replace(spec, pooling=pooling, tied_head=False, logits_scale=1.0)


def _is_encoder(raw: dict[str, Any]) -> bool:
    generates = raw.get("is_decoder") or any(map(GENERATES.search, architecture_names(raw)))
    return str(raw.get("model_type")) in ENCODERS and not generates


def _classifies(raw: dict[str, Any]) -> bool:
    names = architecture_names(raw)
    return any(name.endswith(_CLASSIFIER) for name in names) and not any(map(GENERATES.search, names))


def _classifier(family: Family, keys: _Keys, saved_activation: str | None) -> Pooling:
    names = keys.id2label or {}
    labels = tuple(names.get(index, f"LABEL_{index}") for index in range(len(names) or keys.num_labels or 2))
    named = saved_activation or keys.sentence_transformers.get("activation_fn")
    named = named or keys.sbert_ce_default_activation_function
    if (activation := _SCORE_ACTIVATIONS.get(str(named).rpartition(".")[2])) is None and named:
        raise ConfigError(f"The activation {named} on the model's scores is not supported. Choose another model.")
    pooling = Pooling(
        modes=("cls",), width=len(labels), labels=labels, score_activation=activation, problem_type=keys.problem_type
    )
    if isinstance(family, Bert):
        return replace(pooling, stages=family.classifier(len(labels)))
    head = Dense("score", family.hidden_size, len(labels), bias=False)
    return replace(pooling, modes=("lasttoken",), stages=(head,), padding_id=keys.pad_token_id)


def _tokenizer_limit(folder: Path) -> int | None:
    """A tokenizer without one has a huge number."""
    path = folder / "tokenizer_config.json"
    limit = read_json_object(path).get("model_max_length") if path.exists() else None
    return limit if isinstance(limit, int) and 0 < limit < 2**31 else None


def _in_both_directions(layer: Layer, spec: ModelSpec) -> Layer:
    mixer, first = layer.mixer, spec.layers[0].mixer
    if isinstance(mixer, AttentionSpec) and isinstance(first, AttentionSpec) and first.rope.rope_type == "default":
        biases = {"qkv_bias": mixer.qkv_bias, "output_bias": mixer.output_bias}
        if mixer == replace(AttentionSpec(mixer.heads, mixer.kv_heads, first.head_dim, first.rope), **biases):
            return replace(layer, mixer=replace(mixer, bidirectional=True))
    raise ConfigError(
        "`is_causal` is false, which is supported only for plain attention with an unscaled rope, as in Llama and "
        "Qwen2. Choose another model."
    )
