"""A config.json as transformers understands it, for the models that run on its code. Reading one imports it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from ledgerserve.architectures.family import Transformer
from ledgerserve.architectures.files import architecture_names, convert
from ledgerserve.architectures.rope import Rope
from ledgerserve.architectures.spec import ROUNDINGS, ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
# The types of families that release 0.1.0 could run on transformers' code. Whatever started then must still start.
FORMER_FALLBACKS = (
    *("gemma2", "gemma3", "gemma3_text", "phi3", "granite", "granitemoe", "granitemoeshared"),
    *("ministral3", "mixtral", "glm4_moe", "minimax_m2", "llama4_text"),
)


class Fallback(Transformer, kw_only=True):
    """Only the sizes of its layers mean anything."""

    warnings: tuple[str, ...]

    @classmethod
    def from_transformers(cls, raw: dict[str, Any], folder: Path, config: Config) -> Self:
        architecture, theirs = transformers_config(raw, folder, config)
        _refuse_settings(config, architecture)
        sizes, warnings = _sizes(theirs)
        names = {"architecture": architecture, "model_type": theirs.model_type}
        return convert(sizes | names | {"warnings": warnings}, cls)

    def turning(self) -> tuple[int, float]:
        return self.head_size, 0

    def spec(self, rope: Rope) -> ModelSpec:
        return replace(super().spec(rope), implementation="transformers", warnings=self.warnings)


def transformers_config(raw: dict[str, Any], folder: Path, config: Config) -> tuple[str, "PreTrainedConfig"]:
    """Also gives the architecture."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING

    model_type, names = str(raw.get("model_type")), architecture_names(raw)
    refused = f"The architecture {', '.join(names) or model_type} is not supported"
    if (own := own_class(raw, folder, config)) is not None:
        with running_own_code(own.__name__):
            return own.__name__, own.config_class.from_dict(raw | {"architectures": names or None})
    if (architecture := causal_architecture(model_type)) is None:
        if _own_name(raw):
            raise ConfigError(f"{refused}, except by the model's own code. Give --trust-remote-code to run that.")
        if model_type in CONFIG_MAPPING:
            raise ConfigError(
                f"{refused}: we lack the `model_type` {model_type}, and transformers does not have it as a causal "
                "model of text alone. Choose another model."
            )
        raise ConfigError(
            f"{refused}: neither we nor the installed transformers know the `model_type` {model_type}. "
            "Choose another model, or upgrade transformers."
        )
    # Transformers also has a causal class for BERT, and for the decoder of BART or Whisper alone.
    if names and architecture not in names and _has_encoder(CONFIG_MAPPING[model_type], raw):
        raise ConfigError(f"{refused}: it is an encoder, or needs one. Choose a decoder-only model, BERT or RoBERTa.")
    try:
        return architecture, CONFIG_MAPPING[model_type].from_dict(raw | {"architectures": names or None})
    except (StrictDataclassError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ConfigError(f"Transformers cannot use the model's config.json: {error}. Mend it.") from error


def own_class(raw: dict[str, Any], folder: Path, config: Config) -> Any:
    """The model's class from its own code, if that may run and transformers lacks it. This is where it is imported."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    name = _own_name(raw) if config.trust_remote_code else None
    if name is None or name.rpartition(".")[2] == causal_architecture(str(raw.get("model_type"))):
        return None
    with running_own_code(name):
        return get_class_from_dynamic_module(name, folder, cache_dir=config.download_dir)


@contextmanager
def running_own_code(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # It can raise anything, often because it was written for an older transformers.
        raise ConfigError(
            f"The model's own code for {name} failed with {type(error).__name__}: {error}. "
            "Install what it needs, or choose another model."
        ) from error


def _own_name(raw: dict[str, Any]) -> str | None:
    name = classes.get("AutoModelForCausalLM") if isinstance(classes := raw.get("auto_map"), dict) else None
    return name if isinstance(name, str) else None


def causal_architecture(model_type: str) -> str | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)


def _has_encoder(kind: type["PreTrainedConfig"], raw: dict[str, Any]) -> bool:
    """Without making the config, whose warnings about a model that is refused would bury the reason."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    is_masked = kind.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not raw.get("is_decoder")
    return bool(is_masked or raw.get("is_encoder_decoder", kind.is_encoder_decoder))


def _sizes(config: "PreTrainedConfig") -> tuple[dict[str, Any], tuple[str, ...]]:
    """The keys that size the pools, and warnings."""
    text = config.get_text_config()
    keys = text.to_dict()
    keys |= {usual: keys[own] for usual, own in text.attribute_map.items() if own in keys}
    if other := set(keys.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        raise ConfigError(f"Layers of type {min(other)} cannot run on transformers' code here. Choose another model.")
    found = {"intermediate_size": 4 * keys.get("hidden_size", 1)} | {key: keys[key] for key in _SIZES if keys.get(key)}
    rope = keys.get("rope_parameters") or {}
    kinds = [kind for kind in (rope, *rope.values()) if isinstance(kind, dict)]
    # Longrope picks its frequencies by the longest sequence in the batch, for all that are in it.
    short = [kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"]
    if not short:
        return found, ()
    warning = f"The context is {min(short)} tokens: beyond it, longrope would change the keys that are already cached."
    return found | {"max_position_embeddings": min(short)}, (warning,)


def _refuse_settings(config: Config, architecture: str) -> None:
    """These need a model that is written in our own operations."""
    for flag, given in {
        f"--quantization {config.quantization}": config.quantization in ROUNDINGS,
        "--enable-deterministic-inference": config.enable_deterministic_inference,
        f"--speculative-algorithm {config.speculative_algorithm}": config.drafts_with_head,
        f"--ep-size {config.topology.expert_groups}": config.topology.expert_groups > 1,
        f"--tp-size {config.topology.tp_size}": config.topology.tp_size > 1,
        f"--tp-shards {config.topology.shards}": config.topology.shards > 1,
        f"--pp-size {config.topology.stages}": config.topology.stages > 1,
    }.items():
        if given:
            raise ConfigError(
                f"{flag} cannot go with --model-impl transformers, which {architecture} runs on. Drop it."
            )
