"""The root that release 0.1.0 keyed its entries by. Every name, value and default here is frozen."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec

from ledgerserve.architectures.family import Family, Transformer
from ledgerserve.architectures.gguf.names import is_gguf
from ledgerserve.architectures.layers import AttentionSpec, ExpertsSpec, Layer, Mamba2Spec, MlpSpec, RecurrentSpec
from ledgerserve.architectures.reader import read_family
from ledgerserve.architectures.rope import Rope
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.architectures.transformers_config import FORMER_FALLBACKS
from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.migration import Install
from ledgerserve.kv_transfer.records import KvLayout
from ledgerserve.kv_transfer.storage_key import Settings, file_digest
from ledgerserve.protocol.messages import WorkerInfo

_NATIVE = {
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "granitemoehybrid", "mamba2"),
    *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
}
_SPEC = (
    *("architecture", "implementation", "model_type", "vocab_size", "dtype", "hidden_size", "tied_head"),
    *("embedding_scale", "residual_scale", "logits_scale"),
)
_ROPE = (
    *("rope_type", "rope_theta", "original_max_position_embeddings", "partial_rotary_factor", "factor", "truncate"),
    *("low_freq_factor", "high_freq_factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
)
_WHOLE = {"rank": 0, "size": 1}
_BLANKED = {"context_length": 0, "eos_token_ids": [], "warnings": []}
_BLANKED_SHARD = {"mlp": _WHOLE, "mixer": _WHOLE, "first_layer": 0, "end_layer": None}


class RootV1:
    """It reads its files when it is made: they may be gone by the time that the weights change."""

    def __init__(
        self, config: Config, spec: ModelSpec, info: WorkerInfo, folder: Path, draft_folder: Path | None
    ) -> None:
        self._info, self._sizes = info, [spec.shard.mlp.size, spec.shard.mixer.size]
        self._model: list[Any] = []
        if spec.shard.expert_groups > 1 or is_gguf(folder) or (draft_folder and is_gguf(draft_folder)):
            return
        if spec.implementation == "transformers" or spec.model_type in _NATIVE:
            self._model = [_old_spec(spec, *read_family(folder, config))]
        if spec.implementation == "transformers":
            self._model += [file_digest(folder / "config.json"), config.json_model_override_args]
        self._draft_config = draft_folder and file_digest(draft_folder / "config.json")[:16]

    def root(self, settings: Settings, layout: KvLayout, install: Install) -> bytes | None:
        """None for GGUF files, for expert parallelism, and for a family that only later releases run natively."""
        if not self._model:
            return None
        info, model = self._info, self._model + [install.transformers] * (settings["model_impl"] == "transformers")
        draft = self._draft_config and f"{settings['draft_weights']}/{self._draft_config}"
        identity = {
            "kernel_backend (--kernel-backend)": settings["kernel_backend"],
            "dtype (--dtype)": settings["dtype"],
            "kv_cache_dtype (--kv-cache-dtype)": settings["kv_cache_dtype"],
            "page_size (--page-size)": settings["page_size"],
            "quantization (--quantization)": settings["quantization"],
            "the weights' digest": settings["weights"],
            "the digest of the model's configuration": _digest(model)[:32],
            "the draft model (--speculative-draft-model-path)": draft or "none",
        }
        numerics = {
            "cpu": f"{info.processor}, build {install.library}",
            "cuda": f"{info.processor}, {info.attention_backend}, deterministic: {info.deterministic}",
            "reference": "",
        }[info.kernel_backend]
        page, state = (
            [[b.name, b.first_head, b.heads, b.head_bytes] for b in of] for of in (layout.page, layout.state)
        )
        parts = [1, identity, _digest([1, numerics, install.torch, *self._sizes]), {"page": page, "state": state}]
        return bytes.fromhex(_digest(parts))


def fallback_warnings(config: Config, spec: ModelSpec, folder: Path) -> list[str]:
    """For a folder with entries of 0.1.0. Their keys do not tell which model they are of."""
    refused_then = is_gguf(folder) or spec.scheme or spec.rounding(config) or spec.logits_cap
    if refused_then or spec.implementation != "native" or spec.model_type not in FORMER_FALLBACKS:
        return []
    return [
        f"The disk tier has entries of ledgerserve 0.1.0, which ran {spec.architecture} on transformers' code. "
        "Any of this model are hits only with --model-impl transformers, which is slower."
    ]


def _old_spec(spec: ModelSpec, family: Family, rope: Rope) -> dict[str, Any]:
    """It described one of each kind of layer, even where no layer was of that kind, so the family is asked for them."""
    if isinstance(family, Transformer):
        attention, dense, experts = family.attention(0, rope), family.dense(), family.experts()
    else:
        attention, dense, experts = AttentionSpec(1, 1, 64, rope), MlpSpec(1), None
    kinds = [_old_layer(layer) for layer in spec.layers]
    return {
        **_pick(spec, *_SPEC),
        **_BLANKED,
        **_pick(attention, "heads", "kv_heads", "head_dim", "output_bias"),
        "shard": _BLANKED_SHARD,
        "layers": len(kinds),
        "layer_kinds": kinds,
        "norm_eps": spec.final_norm.eps,
        "norm_offset": spec.final_norm.offset,
        "rope": _pick(rope, *_ROPE),
        # These two went by the type's name, on transformers' code too.
        "qkv_bias": attention.qkv_bias or spec.model_type == "qwen2",
        "qk_norm": spec.model_type.startswith("qwen3"),
        "gated_attention": attention.gated,
        "attention_scale": attention.scale,
        "intermediate_size": dense.size,
        "mlp_bias": dense.bias,
        "recurrence": _old_recurrence(family.recurrence(), sum(kind["recurrent"] for kind in kinds)),
        "mixture": experts and _old_mixture(experts),
    }


def _old_layer(layer: Layer) -> dict[str, Any]:
    mlp = "none" if layer.mlp is None else "dense" if isinstance(layer.mlp, MlpSpec) else "experts"
    window = layer.mixer.window if isinstance(layer.mixer, AttentionSpec) else None
    return {"recurrent": window is None, "window": window or 0, "mlp": mlp}


def _old_recurrence(mixer: RecurrentSpec | None, layers: int) -> dict[str, Any] | None:
    if mixer is None or not layers:
        return None
    return _pick(mixer.shape, "key_heads", "value_heads", "key_dim", "value_dim", "conv_width") | {
        "kind": "mamba2" if isinstance(mixer, Mamba2Spec) else "delta_net",
        "layers": layers,
        "conv_bias": mixer.conv_bias,
        "projection_bias": isinstance(mixer, Mamba2Spec) and mixer.projection_bias,
    }


def _old_mixture(experts: ExpertsSpec) -> dict[str, Any]:
    size, gate = (experts.shared.size, experts.shared_gate) if experts.shared else (0, True)
    others = {"normalize": experts.routing.normalize, "shared_size": size, "shared_gate": gate}
    return _pick(experts, "count", "chosen", "size") | others


def _pick(struct: object, *names: str) -> dict[str, Any]:
    return {name: getattr(struct, name) for name in names}


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()
