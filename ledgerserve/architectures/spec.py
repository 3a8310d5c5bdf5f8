"""What a checkpoint's config.json says, checked. Both processes read it at start, so it imports nothing heavy."""

import json
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from ledgerserve.architectures.families import FAMILIES, Family, Fields
from ledgerserve.architectures.parts import KvShape, Layer, Mixture, Recurrence, Rope, Shard
from ledgerserve.architectures.transformers_config import refuse_settings, sizes, transformers_config
from ledgerserve.config.settings import Config
from ledgerserve.config.topology import given_partition
from ledgerserve.protocol.errors import ConfigError

T = TypeVar("T")
DType = Literal["bfloat16", "float16", "float32"]

_DTYPES: dict[str, DType] = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}
_ROPE_KEPT = ("rope_theta", "partial_rotary_factor")  # When an override replaces the scaling.
_OVERRIDE = "--json-model-override-args"


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    architecture: str
    implementation: Literal["native", "transformers"]  # Transformers' code needs only the sizes that follow.
    model_type: str
    vocab_size: int
    context_length: int  # Prompt + output, with --context-length applied.
    eos_token_ids: tuple[int, ...]
    dtype: DType  # Of the weights once loaded, with --dtype applied.
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_head: bool
    layer_kinds: tuple[Layer, ...]
    recurrence: Recurrence | None = None
    mixture: Mixture | None = None
    gated_attention: bool = False
    norm_offset: float = 0.0  # Added to the stored weight of every norm, except those of recurrent layers.
    attention_scale: float | None = None  # Unless it is head_dim ** -0.5.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # On what each mixer and MLP adds.
    logits_scale: float = 1.0
    shard: Shard = Shard()  # The sizes above are the whole model's. `kv` and `state` are the shard's.
    warnings: tuple[str, ...] = ()

    @property
    def own_layers(self) -> range:
        return range(self.layers)[self.shard.first_layer : self.shard.end_layer]

    @property
    def widest_row(self) -> int:
        """The most floats that one operation takes or gives for a token, at any sharding."""
        widths = [self.hidden_size, (self.heads * (1 + self.gated_attention) + 2 * self.kv_heads) * self.head_dim]
        if any(layer.mlp == "dense" for layer in self.layer_kinds):
            widths.append(2 * self.intermediate_size)
        if recurrence := self.recurrence:
            widths.append(recurrence.channels + recurrence.values + 2 * recurrence.value_heads)
        if mixture := self.mixture:
            widths += [mixture.chosen * max(2 * mixture.size, self.hidden_size), 2 * mixture.shared_size]
        return max(widths)

    @property
    def kv(self) -> KvShape:
        layers, split = sum(not self.layer_kinds[index].recurrent for index in self.own_layers), self.shard.mixer
        if not layers:
            return KvShape(0, 1, 1, self.head_dim)
        heads, kv_heads = (
            split.part(self.heads, "attention heads"),
            split.part(self.kv_heads, "KV heads", replicate=True),
        )
        return KvShape(layers, len(heads), len(kv_heads), self.head_dim)

    @property
    def state(self) -> Recurrence | None:
        layers, split = sum(self.layer_kinds[index].recurrent for index in self.own_layers), self.shard.mixer
        if self.recurrence is None or not layers:
            return None
        values = split.part(self.recurrence.value_heads, "recurrent heads")
        keys = split.part(self.recurrence.key_heads, "recurrent key heads or groups", replicate=True)
        return msgspec.structs.replace(self.recurrence, layers=layers, key_heads=len(keys), value_heads=len(values))


def read_model_spec(folder: Path, config: Config) -> ModelSpec:
    """Raises ConfigError for a model that we cannot run, or would run wrongly."""
    given = read_json_object(folder / "config.json"), config.json_model_override_args or {}
    saved, overrides = map(_text_model, given)
    raw = saved | overrides
    _refuse_variants(raw)
    warnings: tuple[str, ...] = ()
    if native := _native_family(raw, config):
        architecture, family = native
        keys = family.defaults | _own_spelling(raw, family)
    else:
        architecture, theirs = transformers_config(given[0] | given[1])
        refuse_settings(config, architecture)
        keys, warnings = sizes(theirs)
        family, keys = Family(theirs.model_type, (), {}), keys | {"position_embedding_type": None}
    fields = _convert(keys, Fields)
    fields.check(family)
    rope = _rope(saved, overrides, fields)
    return ModelSpec(
        architecture=architecture,
        implementation="native" if native else "transformers",
        model_type=family.model_type,
        vocab_size=fields.vocab_size,
        context_length=_context_length(fields.max_position_embeddings, rope, config.context_length),
        eos_token_ids=_eos_token_ids(folder, raw, fields.vocab_size),
        dtype=_dtype(config, overrides, saved),
        layers=fields.num_hidden_layers,
        hidden_size=fields.hidden_size,
        intermediate_size=fields.intermediate_size,
        heads=fields.num_attention_heads,
        kv_heads=fields.kv_heads,
        head_dim=fields.head_size,
        norm_eps=fields.rms_norm_eps,
        rope=rope,
        qkv_bias=fields.attention_bias or family.model_type == "qwen2",
        output_bias=fields.attention_bias,
        mlp_bias=fields.mlp_bias,
        qk_norm=family.model_type.startswith("qwen3"),
        tied_head=fields.tie_word_embeddings,
        layer_kinds=fields.layers(family),
        recurrence=fields.recurrence(family),
        mixture=fields.mixture(family),
        gated_attention=family.recurrence == "delta_net",
        norm_offset=float(family.recurrence == "delta_net"),
        attention_scale=fields.attention_multiplier,
        embedding_scale=fields.embedding_multiplier,
        residual_scale=fields.residual_multiplier,
        logits_scale=1 / fields.logits_scaling,
        warnings=warnings,
    )


def check_model(config: Config, spec: ModelSpec) -> None:
    """Before any weights are fetched."""
    if spec.implementation != "native" and config.tp_size * config.pp_size > 1:
        flag = "--tp-size" if config.tp_size > 1 else "--pp-size"
        raise ConfigError(
            f"{flag} cannot go with --model-impl transformers, which {spec.architecture} runs on. Use --dp-size."
        )
    if config.pp_size > spec.layers:
        raise ConfigError(f"--pp-size {config.pp_size} is more than the model's {spec.layers} layers. Lower it.")
    if (partition := given_partition(config)) and sum(partition) != spec.layers:
        raise ConfigError(
            f"--pp-layer-partition adds up to {sum(partition)} layers, and the model has {spec.layers}. Mend it."
        )


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, json finds the encoding and drops a byte order mark.
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(
            f"Cannot read {path}: {error.strerror}. A model needs the files that transformers saves."
        ) from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}. Mend it, or download the model again.") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object. Mend it, or download the model again.")
    return value


def _convert(value: object, kind: type[T], where: str = "config.json") -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The model's {where} cannot be used: {error}. Mend it, or use {_OVERRIDE}.") from error


def _text_model(raw: dict[str, Any]) -> dict[str, Any]:
    """A model that also sees images nests what we need."""
    text = _convert(raw.get("text_config") or {}, dict[str, Any], "`text_config`")
    nested = raw | _present(text, *text) | _present(raw, "architectures", "model_type")
    return nested | ({"tie_word_embeddings": True} if raw.get("tie_word_embeddings") and text else {})


def _native_family(raw: dict[str, Any], config: Config) -> tuple[str, Family] | None:
    names = _convert(raw.get("architectures") or [], list[str], "`architectures`")
    model_type = raw.get("model_type")
    if config.model_impl == "transformers":
        return None
    for name, family in FAMILIES.items():
        if name in names or (not names and model_type == family.model_type):
            return name, family
    if config.model_impl == "auto":
        return None
    found = ", ".join(names) or model_type or "(none named in config.json)"
    raise ConfigError(
        f"--model-impl {config.model_impl} does not have the architecture {found}. "
        f"Drop it, or choose a model of {', '.join(FAMILIES)}."
    )


def _own_spelling(raw: dict[str, Any], family: Family) -> dict[str, Any]:
    """Only the keys that this family's own code reads, under the names that `Fields` has for them."""
    keys = {key: raw[key] for key in family.keys if key in raw}
    return keys | {ours: raw[theirs] for theirs, ours in family.spellings.items() if raw.get(theirs) is not None}


def _refuse_variants(raw: dict[str, Any]) -> None:
    if raw.get("quantization_config") or raw.get("quantization") or raw.get("compression_config"):
        raise ConfigError(
            "This checkpoint is already quantized, and we cannot read its weights. "
            "Serve the unquantized model, with --quantization int8 if memory is short."
        )
    if raw.get("is_causal") is False or raw.get("use_bidirectional_attention"):
        raise ConfigError("This model attends in both directions, so it cannot generate text. Choose a causal model.")
    if raw.get("rope_interleaved"):
        raise ConfigError("`rope_interleaved` is not supported. Choose a checkpoint in transformers' own layout.")


def _rope(saved: dict[str, Any], overrides: dict[str, Any], fields: Fields) -> Rope:
    """Reads `rope_scaling` beside `rope_theta`, or `rope_parameters`. An override may use the other form."""
    max_positions = fields.max_position_embeddings
    if fields.position_embedding_type != "rope":
        return Rope(original_max_position_embeddings=max_positions, partial_rotary_factor=0)
    given: dict[str, Any] = {"partial_rotary_factor": fields.turning or 1}
    for source in (saved, overrides):
        if "rope_scaling" in source or "rope_parameters" in source:
            given = {key: given[key] for key in _ROPE_KEPT if key in given}
        given |= _present(source, *_ROPE_KEPT)
        given |= _present(_convert(source.get("rope_parameters") or {}, dict[str, Any]), *_ROPE_KEPT)
        scaling = _convert(source.get("rope_scaling") or source.get("rope_parameters") or {}, dict[str, Any])
        given |= _present(scaling, *scaling) | _present(source, "original_max_position_embeddings")
    kind = str(given.get("rope_type", given.get("type", "default")))
    if kind not in _ROPE_NEEDS:
        raise ConfigError(f"The rope type {kind} is not supported. Choose a model with {', '.join(_ROPE_NEEDS)}.")
    if (given["partial_rotary_factor"] != 1 and not fields.turning) or any(
        isinstance(value, dict) for value in given.values()
    ):
        raise ConfigError("Rotary embeddings on part of a head, or by layer, are not supported. Choose another model.")
    if missing := [key for key in _ROPE_NEEDS[kind] if key not in given]:
        raise ConfigError(f"The rope type {kind} needs {', '.join(missing)}. Mend config.json, or use {_OVERRIDE}.")
    rope = _convert({"original_max_position_embeddings": max_positions} | given | {"rope_type": kind}, Rope, "rope")
    if (turning := int(fields.head_size * rope.partial_rotary_factor)) % 2:
        raise ConfigError(f"Rotary embeddings need an even head size, not {turning}. Mend head_dim in config.json.")
    if kind == "yarn" and "factor" not in given:
        return msgspec.structs.replace(rope, factor=max_positions / rope.original_max_position_embeddings)
    return rope


def _present(source: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: source[key] for key in keys if source.get(key) is not None}


def _context_length(limit: int, rope: Rope, asked: int | None) -> int:
    # Dynamic scaling starts beyond the limit, where it would change the keys that are already cached.
    if rope.rope_type == "yarn":
        limit = max(limit, min(int(rope.original_max_position_embeddings * rope.factor), 2**31 - 1))
    if asked is not None and asked > limit:
        extend = f", or extend the model with a yarn `rope_scaling` in {_OVERRIDE}" * (rope.partial_rotary_factor > 0)
        raise ConfigError(
            f"--context-length {asked} is above the model's {limit} tokens. Give {limit} or less{extend}."
        )
    return asked or limit


def _eos_token_ids(folder: Path, raw: dict[str, Any], vocab_size: int) -> tuple[int, ...]:
    path = folder / "generation_config.json"
    found: list[int] = []
    for source in (raw, read_json_object(path) if path.exists() else {}):
        value = source.get("eos_token_id")
        if value is not None:
            found += _convert(value if isinstance(value, list) else [value], list[int], "`eos_token_id`")
    # An id outside the vocabulary is never sampled, and must not be used as an index.
    return tuple(token for token in dict.fromkeys(found) if 0 <= token < vocab_size)


def _dtype(config: Config, *sources: dict[str, Any]) -> DType:
    named = [source[key] for source in sources for key in ("dtype", "torch_dtype") if source.get(key)]
    name = config.dtype if config.dtype != "auto" else str(named[0] if named else "float32")
    if name not in _DTYPES:
        raise ConfigError(f"The checkpoint's type {name} is not supported. Give --dtype bfloat16, float16 or float32.")
    # Quantized weights go with 16-bit KV, so with --quantization a float32 checkpoint is no reason to refuse.
    return "float16" if config.dtype == "auto" and config.quantization and name == "float32" else _DTYPES[name]
