"""Llama, and the families that differ from it only in biases and per-head norms: Mistral, Qwen2 and Qwen3."""

from typing import Generic

import torch

from ledgerserve.model_executor.backends.ops import A, Attention, M, Ops, Rotary
from ledgerserve.model_executor.models.rope import rotary_frequencies
from ledgerserve.model_executor.weights import EMBEDDING, HEAD, Layout, Weights
from ledgerserve.protocol.model_spec import ModelSpec


def layout(spec: ModelSpec) -> Layout:
    """The name and shape of every tensor. Memory is planned, and the checkpoint checked, before any is read."""
    hidden, inner = spec.hidden_size, spec.intermediate_size
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    layer: Layout = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    if spec.qk_norm:
        layer |= {"self_attn.q_norm.weight": (spec.head_dim,), "self_attn.k_norm.weight": (spec.head_dim,)}
    for name, outputs, inputs, bias in (
        ("self_attn.q_proj", queries, hidden, spec.qkv_bias),
        ("self_attn.k_proj", keys, hidden, spec.qkv_bias),
        ("self_attn.v_proj", keys, hidden, spec.qkv_bias),
        ("self_attn.o_proj", hidden, queries, spec.output_bias),
        ("mlp.gate_proj", inner, hidden, spec.mlp_bias),
        ("mlp.up_proj", inner, hidden, spec.mlp_bias),
        ("mlp.down_proj", hidden, inner, spec.mlp_bias),
    ):
        layer[f"{name}.weight"] = (outputs, inputs)
        if bias:
            layer[f"{name}.bias"] = (outputs,)
    shapes: Layout = {EMBEDDING: (spec.vocab_size, hidden), "model.norm.weight": (hidden,)}
    if not spec.tied_head:
        shapes[HEAD] = (spec.vocab_size, hidden)
    return shapes | {f"model.layers.{i}.{name}": shape for i in range(spec.layers) for name, shape in layer.items()}


class Llama(Generic[A, M]):
    def __init__(self, spec: ModelSpec, ops: Ops[A, M], weights: Weights) -> None:
        self._ops, self._eps = ops, spec.norm_eps
        # The largest tensors go first: while one is being packed it is in memory twice.
        self._embedding = ops.matrix(weights.read(EMBEDDING), None)
        self.head = ops.matrix(weights.read(HEAD), None) if HEAD in weights.layout else self._embedding
        frequencies, scale = rotary_frequencies(spec.rope, spec.head_dim)
        rotary = Rotary(ops.vector(frequencies), scale)
        self._layers = [_Layer(spec, ops, weights, index, rotary) for index in range(spec.layers)]
        self._norm = ops.vector(weights.read("model.norm.weight"))

    def forward(self) -> A:
        x = self._ops.embed(self._embedding)
        for layer in self._layers:
            x = layer.forward(x, last=layer is self._layers[-1])
        return self._ops.rms_norm(x, self._norm, self._eps)


class _Layer(Generic[A, M]):
    def __init__(self, spec: ModelSpec, ops: Ops[A, M], weights: Weights, index: int, rotary: Rotary) -> None:
        def norm(name: str) -> torch.Tensor:
            return ops.vector(weights.read(f"model.layers.{index}.{name}.weight"))

        def linear(*names: str) -> tuple[torch.Tensor, torch.Tensor | None]:
            return weights.read_linear([f"model.layers.{index}.{name}" for name in names])

        self._ops, self._eps = ops, spec.norm_eps
        self._attention_norm, self._mlp_norm = norm("input_layernorm"), norm("post_attention_layernorm")
        q_norm, k_norm = (norm("self_attn.q_norm"), norm("self_attn.k_norm")) if spec.qk_norm else (None, None)
        self._attention = Attention(index, rotary, q_norm, k_norm, spec.norm_eps, spec.head_dim**-0.5)
        self._qkv = ops.matrix(*linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"))
        self._output = ops.matrix(*linear("self_attn.o_proj"))
        (gate, gate_bias), (up, up_bias) = linear("mlp.gate_proj"), linear("mlp.up_proj")
        self._gate_up = ops.gated_matrix(gate, up, gate_bias, up_bias)
        self._down = ops.matrix(*linear("mlp.down_proj"))

    def forward(self, x: A, *, last: bool) -> A:
        """The last layer stores KV for every token, but goes on only with the rows that somebody will read."""
        ops = self._ops
        qkv = ops.linear(ops.rms_norm(x, self._attention_norm, self._eps), self._qkv)
        mixed = ops.attention(qkv, self._attention, outputs_only=last)
        x = ops.linear(mixed, self._output, residual=ops.outputs(x) if last else x)
        inner = ops.swiglu(ops.rms_norm(x, self._mlp_norm, self._eps), self._gate_up)
        return ops.linear(inner, self._down, residual=x)
