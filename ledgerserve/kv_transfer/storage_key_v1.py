"""The root that release 0.1.0 keyed its entries by. Every name, value and default here is frozen."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.migration import Install
from ledgerserve.kv_transfer.records import KvLayout
from ledgerserve.kv_transfer.storage_key import Settings, file_digest
from ledgerserve.protocol.messages import WorkerInfo

_SPEC = (
    *("architecture", "implementation", "model_type", "vocab_size", "dtype", "layers", "hidden_size"),
    *("intermediate_size", "heads", "kv_heads", "head_dim", "norm_eps", "rope", "qkv_bias", "output_bias", "mlp_bias"),
    *("qk_norm", "tied_head", "layer_kinds", "recurrence", "mixture", "gated_attention", "norm_offset"),
    *("attention_scale", "embedding_scale", "residual_scale", "logits_scale"),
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
        fields = msgspec.to_builtins(spec)
        self._model: list[Any] = [{name: fields[name] for name in _SPEC} | _BLANKED | {"shard": _BLANKED_SHARD}]
        if spec.implementation == "transformers":
            self._model += [file_digest(folder / "config.json"), config.json_model_override_args]
        self._draft_config = draft_folder and file_digest(draft_folder / "config.json")[:16]

    def root(self, settings: Settings, layout: KvLayout, install: Install) -> bytes:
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


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()
