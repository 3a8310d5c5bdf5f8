"""Attention. Like every mixer it holds its shard's heads, so its `output` gives a part of a sum."""

from typing import Generic

from ledgerserve.architectures.layers import AttentionSpec
from ledgerserve.model_executor.backends.ops import A, Attention, M, Ops
from ledgerserve.model_executor.layers.collectives import Collectives
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.weights.loader import TensorSlice, span


class AttentionMixer(Generic[M]):
    def __init__(self, spec: AttentionSpec, context: LayerContext[M], layer: str, in_pool: int) -> None:
        load, hidden, split = context.load, context.hidden_size, context.shard.mixer
        prefix, dim, (heads, kv_heads) = f"{layer}.self_attn", spec.head_dim, spec.own_heads(split)
        q = TensorSlice(f"{prefix}.q_proj.weight", (spec.heads * dim * (1 + spec.gated), hidden), [span(heads, dim)])
        kv = [
            TensorSlice(f"{prefix}.{x}_proj.weight", (spec.kv_heads * dim, hidden), [span(kv_heads, dim)]) for x in "kv"
        ]
        gate = []
        if spec.gated:
            q, *gate = (q._replace(ranges=[span(range(1), dim, (2 * h + i) * dim) for h in heads]) for i in (0, 1))
        self._input = load.matrix(q, *kv, *gate, bias=spec.qkv_bias, qkv=True)
        output = TensorSlice(f"{prefix}.o_proj.weight", (hidden, spec.heads * dim), [span(heads, dim)], axis=1)
        self.output = load.matrix(output, bias=spec.output_bias and split.rank == 0)
        norm = spec.head_norm
        q_norm, k_norm = (context.norm(norm, f"{prefix}.{x}_norm", dim) if norm else None for x in "qk")
        rotary, eps, scale = context.rotary(spec), norm.eps if norm else 0.0, spec.scale or dim**-0.5
        self._layer = Attention(in_pool, rotary, q_norm, k_norm, eps, scale, spec.window, gated=spec.gated)

    def mix(self, ops: Ops[A, M], x: A, collectives: Collectives | None, *, outputs_only: bool) -> A:
        return ops.attention(ops.linear(x, self._input), self._layer, outputs_only=outputs_only)
