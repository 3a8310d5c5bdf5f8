"""The config.json and generation_config.json that a GGUF file stands for."""

from typing import Any

from ledgerserve.architectures.family import Family, Transformer, families
from ledgerserve.architectures.gguf.facts import ROPE_TENSORS, GgufFacts, layer_count, stored_floats
from ledgerserve.architectures.gguf.header import Header, architecture_at_start
from ledgerserve.architectures.gguf.vocabulary import end_token_ids
from ledgerserve.architectures.scheme import Scheme
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

# From keys of config.json to those of the file.
_KEYS = {"hidden_size": "embedding_length", "max_position_embeddings": "context_length"}
_TRANSFORMER_KEYS = {"num_attention_heads": "attention.head_count", "rms_norm_eps": "attention.layer_norm_rms_epsilon"}
_OPTIONAL_KEYS = {"intermediate_size": "feed_forward_length", "is_causal": "attention.causal"}
_ROPE_KEYS = {
    "rope_theta": "freq_base",
    "rope_type": "scaling.type",
    "factor": "scaling.factor",
    "original_max_position_embeddings": "scaling.original_context_length",
    "attention_factor": "scaling.yarn_attn_factor",
    "beta_fast": "scaling.yarn_beta_fast",
    "beta_slow": "scaling.yarn_beta_slow",
    "truncate": "scaling.yarn_truncate",
}
_SAMPLING_KEYS = {
    **{key: key for key in ("top_k", "top_p", "min_p")},
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
}


def gguf_family(header: Header) -> tuple[type[Family], GgufFacts]:
    known = _families_of(header.architecture, header.path)
    marks = [mark for mark in known if mark and header.find(f"{{arch}}.{mark}")]
    family = known[marks[0] if marks else ""]
    return family, family.gguf


def _families_of(architecture: str, where: object) -> dict[str, type[Family]]:
    """By `GgufFacts.marked_by`."""
    known: dict[str, dict[str, type[Family]]] = {}
    for family in families().values():
        for name in family.gguf.architectures if "gguf" in vars(family) else ():
            known.setdefault(name, {})[family.gguf.marked_by] = family
    if architecture not in known:
        raise ConfigError(
            f"The architecture {architecture[:80]} of {where} is not supported in GGUF. "
            f"Choose a file of {', '.join(sorted(known))}, or the model's safetensors."
        )
    return known[architecture]


def check_start(start: bytes, where: str) -> None:
    """Refuses an architecture that we lack, if the first bytes of a file name one."""
    if architecture := architecture_at_start(start):
        _families_of(architecture, where)


def gguf_config(header: Header) -> dict[str, Any]:
    _refuse_variants(header)
    family, facts = gguf_family(header)
    attends, (architecture, model_type) = issubclass(family, Transformer), list(family.model_types.items())[-1]
    needed = _KEYS | (_TRANSFORMER_KEYS if attends else {}) | dict(facts.keys)
    raw = {
        "architectures": [architecture],
        "model_type": model_type,
        "vocab_size": header.tensor("token_embd.weight").shape[0],
        "num_hidden_layers": layer_count(header),
        "num_nextn_predict_layers": header.get("{arch}.nextn_predict_layers", int, 0),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "eos_token_id": end_token_ids(header),
        "dtype": _dtype(header),
        **_found(header, "{arch}.", _OPTIONAL_KEYS),
        **{ours: header.get(f"{{arch}}.{theirs}", object) for ours, theirs in needed.items()},
    }
    return raw | (_attention(header, facts) if attends else {}) | facts.derived(header)


def gguf_scheme(header: Header, config: Config) -> Scheme | None:
    """A file of floats is an unquantized model, which --quantization int8 can round."""
    has_floats = all(tensor.type in ("F16", "BF16", "F32") for tensor in header.tensors.values())
    if not has_floats or config.quantization == "gguf":
        return Scheme("gguf")
    if config.quantization not in (None, "unquant", "int8"):
        raise ConfigError(
            f"--quantization {config.quantization} cannot go with {header.path}, a GGUF file of floats. "
            "Drop it, or give int8 to round the weights as they load."
        )
    return None


def gguf_generation_config(header: Header) -> dict[str, Any]:
    return _found(header, "general.sampling.", _SAMPLING_KEYS)


def _found(header: Header, prefix: str, keys: dict[str, str]) -> dict[str, Any]:
    return {ours: value for ours, theirs in keys.items() if (value := header.find(prefix + theirs)) is not None}


def _refuse_variants(header: Header) -> None:
    if (kind := header.get("general.type", str, "model")) != "model":
        raise ConfigError(f"{header.path} is a GGUF file of the type {kind[:80]}, not a model. Name the model's file.")
    if header.find("{arch}.pooling_type"):
        raise ConfigError(f"{header.path} embeds or ranks text, and does not generate it. Choose a causal model.")
    if header.find("prism.hadamard.version"):
        raise ConfigError(f"{header.path} needs a Hadamard transform, which we lack. Choose another file.")


def _dtype(header: Header) -> str:
    """Quantized values have more digits than bfloat16."""
    types = {tensor.type for tensor in header.tensors.values()} - {"F32"}
    return "float32" if not types else "bfloat16" if types == {"BF16"} else "float16"


def _attention(header: Header, facts: GgufFacts) -> dict[str, Any]:
    heads = header.get("{arch}.attention.head_count", int)
    size = header.get("{arch}.attention.key_length", int, header.get("{arch}.embedding_length", int) // max(heads, 1))
    kv_heads = header.find("{arch}.attention.head_count_kv") or heads
    rope = facts.rope(header) | _found(header, "{arch}.rope.", _ROPE_KEYS)
    rope.setdefault("partial_rotary_factor", header.get("{arch}.rope.dimension_count", int, size) / max(size, 1))
    if (kind := rope.get("rope_type", "linear" if rope.get("factor") else "none")) == "none":
        rope.pop("factor", None)
    rope["rope_type"] = "default" if kind == "none" else kind
    rope |= {key: stored_floats(header, name) for name, key in ROPE_TENSORS.items() if name in header.tensors}
    if "long_factor" in rope:
        rope |= {"rope_type": "longrope", "attention_factor": header.find("{arch}.rope.scaling.attn_factor")}
    return {
        "num_key_value_heads": max(kv_heads) if isinstance(kv_heads, list) else kv_heads,  # A recurrent layer has 0.
        "head_dim": size,
        "rope_parameters": rope,
    }
