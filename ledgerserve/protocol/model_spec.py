"""What a checkpoint's config.json says, checked. Both processes read it at start, so it imports nothing heavy."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from ledgerserve.protocol.config import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.model_parts import KvShape, Layer, Mixture, Positive, Recurrence, Rope, Shard, Size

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
_OVERRIDE = "--json-model-override-args"


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    architecture: str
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
    shard: Shard = Shard()  # The sizes above are the whole model's. `kv` and `state` are the shard's.
    warnings: tuple[str, ...] = ()

    @property
    def own_layers(self) -> range:
        return range(self.layers)[self.shard.first_layer : self.shard.end_layer]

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


class _Fields(msgspec.Struct, kw_only=True):
    """The keys that we read. The defaults are those of transformers."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Annotated[int, msgspec.Meta(ge=0)] | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None


class _Family(msgspec.Struct, frozen=True):
    model_type: str
    defaults: dict[str, Any]  # For keys that config.json leaves out.
    fixed: dict[str, Any]  # Keys that this family's own code ignores.


_FAMILIES = {
    "LlamaForCausalLM": _Family("llama", {"max_position_embeddings": 2048}, {"use_sliding_window": False}),
    "MistralForCausalLM": _Family(
        "mistral",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8},
        {"attention_bias": False, "mlp_bias": False, "use_sliding_window": True, "max_window_layers": 0},
    ),
    "Qwen2ForCausalLM": _Family(
        "qwen2",
        {"max_position_embeddings": 32768, "num_key_value_heads": 32},
        {"attention_bias": False, "mlp_bias": False},
    ),
    "Qwen3ForCausalLM": _Family(
        "qwen3", {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128}, {"mlp_bias": False}
    ),
}


def read_model_spec(folder: Path, config: Config) -> ModelSpec:
    """Raises ConfigError for a model that we cannot run, or would run wrongly."""
    saved, overrides = read_json_object(folder / "config.json"), config.json_model_override_args or {}
    raw = saved | overrides
    architecture = _architecture(raw)
    family = _FAMILIES[architecture]
    _refuse_variants(raw)
    fields = _convert(family.defaults | raw | family.fixed, _Fields)
    kv_heads = fields.num_key_value_heads or fields.num_attention_heads
    head_dim = fields.head_dim or fields.hidden_size // fields.num_attention_heads
    _check_layers(fields, kv_heads, head_dim)
    rope = _rope(saved, overrides, fields.max_position_embeddings)
    context_length, warnings = _context_length(fields, rope, config.context_length)
    return ModelSpec(
        architecture=architecture,
        model_type=family.model_type,
        vocab_size=fields.vocab_size,
        context_length=context_length,
        eos_token_ids=_eos_token_ids(folder, raw, fields.vocab_size),
        dtype=_dtype(config, overrides, saved),
        layers=fields.num_hidden_layers,
        hidden_size=fields.hidden_size,
        intermediate_size=fields.intermediate_size,
        heads=fields.num_attention_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=fields.rms_norm_eps,
        rope=rope,
        qkv_bias=fields.attention_bias or family.model_type == "qwen2",
        output_bias=fields.attention_bias,
        mlp_bias=fields.mlp_bias,
        qk_norm=family.model_type == "qwen3",
        tied_head=fields.tie_word_embeddings,
        layer_kinds=(Layer(),) * fields.num_hidden_layers,
        warnings=warnings,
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


def _architecture(raw: dict[str, Any]) -> str:
    names = _convert(raw.get("architectures") or [], list[str], "`architectures`")
    model_type = raw.get("model_type")
    for name, family in _FAMILIES.items():
        if name in names or (not names and model_type == family.model_type):
            return name
    found = ", ".join(names) or model_type or "(none named in config.json)"
    raise ConfigError(f"The architecture {found} is not supported. Choose a model of {', '.join(_FAMILIES)}.")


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


def _check_layers(fields: _Fields, kv_heads: int, head_dim: int) -> None:
    if fields.hidden_act not in ("silu", "swish"):
        raise ConfigError(f"The activation {fields.hidden_act} is not supported. Choose a model that uses silu.")
    if fields.num_attention_heads % kv_heads:
        raise ConfigError(
            f"{fields.num_attention_heads} attention heads cannot share {kv_heads} KV heads evenly. "
            "Mend num_key_value_heads in config.json."
        )
    if head_dim % 2 or head_dim == 0:
        raise ConfigError(f"Rotary embeddings need an even head size, not {head_dim}. Mend head_dim in config.json.")
    if other := set(fields.layer_types or ()) - {"full_attention", "sliding_attention"}:
        raise ConfigError(f"Layers of type {', '.join(sorted(other))} are not supported. Choose a dense model.")


def _rope(saved: dict[str, Any], overrides: dict[str, Any], max_positions: int) -> Rope:
    """Reads `rope_scaling` beside `rope_theta`, or `rope_parameters`. An override may use the other form."""
    given: dict[str, Any] = {}
    for source in (saved, overrides):
        if "rope_scaling" in source or "rope_parameters" in source:
            given = {key: given[key] for key in ("rope_theta", "partial_rotary_factor") if key in given}
        given |= _present(source, "rope_theta", "partial_rotary_factor")
        given |= _present(_convert(source.get("rope_parameters") or {}, dict[str, Any]), "rope_theta")
        scaling = _convert(source.get("rope_scaling") or source.get("rope_parameters") or {}, dict[str, Any])
        given |= _present(scaling, *scaling) | _present(source, "original_max_position_embeddings")
    kind = str(given.get("rope_type", given.get("type", "default")))
    if kind not in _ROPE_NEEDS:
        raise ConfigError(f"The rope type {kind} is not supported. Choose a model with {', '.join(_ROPE_NEEDS)}.")
    if given.get("partial_rotary_factor", 1) != 1 or any(isinstance(value, dict) for value in given.values()):
        raise ConfigError("Rotary embeddings on part of a head, or by layer, are not supported. Choose another model.")
    if missing := [key for key in _ROPE_NEEDS[kind] if key not in given]:
        raise ConfigError(f"The rope type {kind} needs {', '.join(missing)}. Mend config.json, or use {_OVERRIDE}.")
    rope = _convert({"original_max_position_embeddings": max_positions} | given | {"rope_type": kind}, Rope, "rope")
    if kind == "yarn" and "factor" not in given:
        return msgspec.structs.replace(rope, factor=max_positions / rope.original_max_position_embeddings)
    return rope


def _present(source: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: source[key] for key in keys if source.get(key) is not None}


def _context_length(fields: _Fields, rope: Rope, asked: int | None) -> tuple[int, tuple[str, ...]]:
    # Dynamic scaling starts beyond this limit, where it would change the keys that are already cached.
    limit = fields.max_position_embeddings
    if rope.rope_type == "yarn":
        limit = max(limit, min(int(rope.original_max_position_embeddings * rope.factor), 2**31 - 1))
    if fields.layer_types is None:
        slides = fields.use_sliding_window and fields.max_window_layers < fields.num_hidden_layers
    else:
        slides = fields.use_sliding_window and "sliding_attention" in fields.layer_types
    window = fields.sliding_window if slides and fields.sliding_window else limit
    if asked is not None and asked > window < limit:
        raise ConfigError(
            f"--context-length {asked} is above the model's sliding window of {window} tokens, and attention beyond "
            f"the window is not supported. Give {window} or less."
        )
    if asked is not None and asked > limit:
        raise ConfigError(
            f"--context-length {asked} is above the model's {limit} tokens. Give {limit} or less, or extend the model "
            f"with a yarn `rope_scaling` in {_OVERRIDE}."
        )
    if asked is None and window < limit:
        return window, (
            f"The context is {window} tokens, not {limit}: attention beyond the model's sliding window is not "
            "supported.",
        )
    return asked or limit, ()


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
