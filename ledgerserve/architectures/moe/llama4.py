"""Llama 4: attention within chunks, but over everything in layers without rope, and experts beside a shared one."""

from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from ledgerserve.architectures.family import Transformer
from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.gguf.facts import GgufFacts, layer_count, layers_with
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.layers import (
    AttentionSpec,
    ExpertsSpec,
    MlpSpec,
    NormSpec,
    QueryScaling,
    Routing,
    Stacking,
)
from ledgerserve.architectures.rope import Rope
from ledgerserve.protocol.errors import ConfigError


def _from_gguf(header: Header) -> dict[str, Any]:
    """The file does not say whether queries and keys are normed. As in llama.cpp, all but Maverick's are."""
    experts = header.get("{arch}.expert_count", int, 0)
    raw = {
        "num_local_experts": experts,
        "num_experts_per_tok": header.get("{arch}.expert_used_count", int, 0),
        "moe_layers": [index for index, sparse in enumerate(layers_with(header, "ffn_gate_inp.weight")) if sparse],
        "use_qk_norm": experts != 128,
    }
    unchunked = {"attention_chunk_size": None, "no_rope_layers": [1] * layer_count(header)}
    return raw | (unchunked if header.find("{arch}.attention.sliding_window") == 0 else {})


class Llama4(Transformer):
    model_types: ClassVar = {"Llama4ForConditionalGeneration": "llama4", "Llama4ForCausalLM": "llama4_text"}
    tensor_names: ClassVar = Transformer.tensor_names | {r"\.feed_forward\.": ".mlp.", r"\.mlp\.router\.": ".mlp.gate."}
    default_theta: ClassVar = 500000.0
    gguf: ClassVar = GgufFacts(
        ("llama4",),
        {"intermediate_size": "expert_feed_forward_length", "intermediate_size_mlp": "feed_forward_length"},
        _from_gguf,
    )

    max_position_embeddings: Size = 131072
    intermediate_size_mlp: Size = 16384
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = True
    no_rope_layers: list[int] | None = None  # Despite its name, 1 for a layer that has rope.
    no_rope_layer_interval: Size = 4
    attention_chunk_size: Size | None = 8192
    layer_types: list[Literal["chunked_attention", "full_attention"]] | None = None
    attn_temperature_tuning: bool | int = True
    floor_scale: Size = 8192
    attn_scale: float = 0.1
    num_local_experts: Count = 16
    num_experts_per_tok: Count = 1
    moe_layers: list[int] | None = None
    interleave_moe_layer_step: Count = 1

    def check(self) -> None:
        super().check()
        for key, listed in (("no_rope_layers", self.no_rope_layers), ("layer_types", self.layer_types)):
            if listed and len(listed) < self.num_hidden_layers:
                raise ConfigError(f"`{key}` names {len(listed)} of {self.num_hidden_layers} layers. Mend config.json.")

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        turns = self.no_rope_layers[index] if self.no_rope_layers else (index + 1) % self.no_rope_layer_interval
        is_chunked = self.layer_types[index] == "chunked_attention" if self.layer_types else turns
        bias, chunk = self.attention_bias, self.attention_chunk_size if is_chunked else 0
        plain = replace(super().attention(index, rope), qkv_bias=bias, output_bias=bias, chunk=chunk or 0)
        if not turns:
            scaling = QueryScaling(self.attn_scale, self.floor_scale, 1) if self.attn_temperature_tuning else None
            still = Rope(original_max_position_embeddings=self.max_position_embeddings, partial_rotary_factor=0)
            return replace(plain, rope=still, query_scaling=scaling)
        if not self.use_qk_norm:
            return replace(plain, rope=replace(rope, paired=True))
        # The norm follows the rotation and ours precedes it. That is the same, but for undoing YaRN's factor.
        norm = NormSpec(self.rms_norm_eps, weighted=False)
        return replace(plain, rope=replace(rope, paired=True, attention_factor=1.0), head_norm=norm)

    def dense(self) -> MlpSpec:
        return MlpSpec(self.intermediate_size_mlp)

    def experts(self) -> ExpertsSpec | None:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        routing = Routing(sigmoid=True, normalize=False, weighs_input=True)
        shared, stacking = MlpSpec(self.intermediate_size, module="mlp.shared_expert"), Stacking(transposed=True)
        return ExpertsSpec(*sizes, routing, shared=shared, stacking=stacking) if self.moe_layers != [] else None

    def is_sparse(self, index: int) -> bool:
        step = self.interleave_moe_layer_step
        return index in self.moe_layers if self.moe_layers is not None else step > 0 and (index + 1) % step == 0
