"""Gemma 4: Gemma 3 with plain norms, a norm on values, and wider heads in the layers without a window.

The small models have per-layer embeddings and layers that reuse KV. The large take their values from their keys, and
one has experts beside its MLP.
"""

from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from ledgerserve.architectures.dense.gemma2 import GELU, gemma_keys
from ledgerserve.architectures.dense.gemma3 import FULL, Gemma3
from ledgerserve.architectures.family import SLIDING, check_sharing
from ledgerserve.architectures.files import Count, Size
from ledgerserve.architectures.gguf.facts import GgufFacts, layers_with, stored_floats
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.layers import AttentionSpec, ExpertsSpec, Layer, NormSpec, PerLayerEmbeddingSpec
from ledgerserve.architectures.rope import Rope, of_layer_type, read_rope, with_default
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.protocol.errors import ConfigError

_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


def _from_gguf(header: Header) -> dict[str, Any]:
    def by_layer(key: str) -> list[int]:
        key = f"{{arch}}.{key}"
        return header.get(key, list[int]) or [0] if isinstance(header.find(key), list) else [header.get(key, int)]

    sliding = header.get("{arch}.attention.sliding_window_pattern", list[bool])
    widths, kv_heads = by_layer("feed_forward_length"), by_layer("attention.head_count_kv")
    keys, values = (layers_with(header, f"attn_{part}.weight") for part in "kv")
    divisors = stored_floats(header, "rope_freqs.weight")  # 1 for the pairs that turn, and huge for the others.
    share, theta = divisors.count(1) / max(len(divisors), 1), header.find("{arch}.rope.freq_base")
    table = header.tensors.get("per_layer_token_embd.weight") or header.tensor("token_embd.weight")
    # The first layer has a window and its own KV, and the last has no window.
    return gemma_keys(header) | {
        "layer_types": [SLIDING if slides else FULL for slides in sliding],
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[-1],
        "head_dim": header.get("{arch}.attention.key_length_swa", int),
        "global_head_dim": header.get("{arch}.attention.key_length", int),
        "attention_k_eq_v": keys != values,
        "rope_parameters": _FULL_ROPE | {"partial_rotary_factor": share, "rope_theta": theta},
        "rope_local_base_freq": header.get("{arch}.rope.freq_base_swa", float, 10000.0),
        "num_kv_shared_layers": header.get("{arch}.attention.shared_kv_layers", int, 0),
        "hidden_size_per_layer_input": header.get("{arch}.embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": table.shape[0],
        "enable_moe_block": any(layers_with(header, "ffn_gate_inp.weight")),
        "num_experts": header.find("{arch}.expert_count"),
        "top_k_experts": header.find("{arch}.expert_used_count"),
        "moe_intermediate_size": header.find("{arch}.expert_feed_forward_length") or None,
    }


class Gemma4(Gemma3):
    model_types: ClassVar = {"Gemma4ForConditionalGeneration": "gemma4", "Gemma4ForCausalLM": "gemma4_text"}
    tensor_names: ClassVar = Gemma3.tensor_names | {
        r"\.router\.proj\.": ".mlp.gate.",
        r"\.router\.": ".mlp.gate.",
        r"(\.layers\.\d+)(\.moe)?\.experts\.": r"\1.mlp.experts.",
    }
    other_keys: ClassVar = {"expert_intermediate_size": "moe_intermediate_size"}
    gguf: ClassVar = GgufFacts(("gemma4",), derived=_from_gguf)

    vocab_size: Size = 262144
    sliding_window: Count | None = 512
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, _Heads] | None = None  # Transformers saves this in place of the two above.
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False  # In the layers that reuse KV.
    hidden_size_per_layer_input: Count | None = 256
    vocab_size_per_layer_input: Size = 262144
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Size | None = None

    def check(self) -> None:
        if self.enable_moe_block and not self.moe_intermediate_size:
            raise ConfigError("`enable_moe_block` needs a `moe_intermediate_size`. Mend config.json.")
        super().check()
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ConfigError("`vocab_size_per_layer_input` is below `vocab_size`. Mend config.json.")
        for index in range(self.num_hidden_layers):
            check_sharing(self.num_attention_heads, "attention heads", self._heads(index)[0], "KV heads")
            if (source := self._kv_source(index)) is not None and self._heads(source) != self._heads(index):
                raise ConfigError(f"Layer {index} reuses the KV of layer {source}, with other heads. Mend config.json.")

    def norm(self) -> NormSpec:
        return NormSpec(self.rms_norm_eps)

    def rope(self, sources: list[dict[str, Any]]) -> Rope:
        sources = with_default([of_layer_type(source, FULL) for source in sources], _FULL_ROPE)
        _, size = self._heads(self.num_hidden_layers - 1)
        return read_rope(sources, self.max_position_embeddings, self.default_theta, size, 1)

    def slides(self, index: int) -> bool:
        return super().slides(index) and index < self.num_hidden_layers - 1

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        kv_heads, size = self._heads(index)
        return replace(
            super().attention(index, rope),
            kv_heads=kv_heads,
            head_dim=size,
            scale=1.0,
            value_norm=True,
            values_from_keys=self.attention_k_eq_v and not self.slides(index),
            kv_source=self._kv_source(index),
        )

    def experts(self) -> ExpertsSpec | None:
        sizes = self.num_experts or 0, self.top_k_experts or 0, self.moe_intermediate_size or 0
        return ExpertsSpec(*sizes, activation=GELU, scales=True) if self.enable_moe_block else None

    def layer(self, index: int, rope: Rope) -> Layer:
        is_wide = self.use_double_wide_mlp and index in self._reusing
        dense, experts = replace(self.dense(), size=self.intermediate_size * (1 + is_wide)), self.experts()
        sizes = self.hidden_size_per_layer_input or 0, self.num_hidden_layers, self.vocab_size_per_layer_input
        return replace(
            super().layer(index, rope),
            mlp=experts or dense,
            beside=dense if experts else None,
            embedding=PerLayerEmbeddingSpec(*sizes, self.norm(), GELU) if sizes[0] else None,
            scaled=True,
        )

    def spec(self, rope: Rope) -> ModelSpec:
        """Checkpoints have keys and values even for the layers that reuse KV."""
        spec, layers = super().spec(rope), "|".join(map(str, self._reusing))
        unused = {rf"^(?=model\.layers\.({layers})\.self_attn\.[kv]_)": "unused."}
        return replace(spec, tensor_names=spec.tensor_names | unused)

    @property
    def _reusing(self) -> range:
        return range(max(self.num_hidden_layers - self.num_kv_shared_layers, 0), self.num_hidden_layers)

    def _kv_source(self, index: int) -> int | None:
        """The last layer of its type that stores KV."""
        if index not in self._reusing:
            return None
        if not (alike := [other for other in range(self._reusing.start) if self.slides(other) == self.slides(index)]):
            raise ConfigError(f"No layer stores the KV that layer {index} reuses. Lower `num_kv_shared_layers`.")
        return alike[-1]

    def _heads(self, index: int) -> tuple[int, int]:
        """A layer's KV heads, and their size."""
        if self.per_layer_config is not None:
            padded = (heads for key, heads in self.per_layer_config.items() if key.lstrip("0") == str(index or ""))
            own = next(padded, _Heads())
        elif self.slides(index):
            own = _Heads()
        else:
            own = _Heads(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        return own.num_key_value_heads or self.kv_heads, own.head_dim or self.head_size


class Gemma4Unified(Gemma4):
    model_types: ClassVar = {
        "Gemma4UnifiedForConditionalGeneration": "gemma4_unified",
        "Gemma4UnifiedForCausalLM": "gemma4_unified_text",
    }

    max_position_embeddings: Size = 262144
    sliding_window: Count | None = 1024
    hidden_size_per_layer_input: Count | None = 0
