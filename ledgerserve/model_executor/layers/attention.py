"""Attention. Like every mixer it holds its shard's heads, so its `output` gives a part of a sum."""

from typing import Generic

import torch
from torch import Tensor

from ledgerserve.architectures.layers import AttentionSpec
from ledgerserve.model_executor.backends.ops import A, Attention, Bidirectional, M, Ops
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.layers.rope import turning_order
from ledgerserve.model_executor.weights.loader import TensorSlice, span


class AttentionMixer(Generic[M]):
    def __init__(self, spec: AttentionSpec, context: LayerContext[M], layer: str, in_pool: int) -> None:
        load, hidden, split = context.load, context.hidden_size, context.shard.mixer
        prefix, dim, (heads, kv_heads) = f"{layer}.self_attn", spec.head_dim, spec.own_heads(split)
        self._input = load.matrix(*_projections(spec, prefix, hidden, heads, kv_heads), bias=spec.qkv_bias, qkv=True)
        output = TensorSlice(f"{prefix}.o_proj.weight", (hidden, spec.heads * dim), [span(heads, dim)], axis=1)
        self.output = load.matrix(output, bias=spec.output_bias and split.rank == 0)
        self._whole_norm = _WholeNorm(spec, context, prefix) if spec.whole_norm else None
        self.across = self._whole_norm if split.size > 1 else None
        norm, order = spec.head_norm, turning_order(spec.rope, dim)
        stores = spec.kv_source is None
        q_norm = context.norm(norm, f"{prefix}.q_norm", dim, order=order) if norm else None
        k_norm = context.norm(norm, f"{prefix}.k_norm", dim, order=order) if norm and stores else None
        self._layer: Attention | Bidirectional
        if spec.bidirectional:
            pairs = int(dim * spec.rope.partial_rotary_factor) // 2
            self._layer = Bidirectional(
                heads=len(heads), kv_heads=len(kv_heads), head_dim=dim, scale=dim**-0.5, rotary_pairs=pairs
            )
            return
        self._layer = Attention(
            in_pool,
            context.rotary(spec),
            q_norm,
            k_norm,
            norm.eps if norm else 0.0,
            spec.scale or dim**-0.5,
            spec.window,
            context.first_position,
            heads=len(heads),
            gated=spec.gated,
            chunk=spec.chunk,
            query_scaling=spec.query_scaling,
            cap=spec.cap,
            sinks=load.vector(TensorSlice(f"{prefix}.sinks", (spec.heads,), [heads])) if spec.sinks else None,
            value_norm=spec.value_norm and stores,
            stores=stores,
        )

    def mix(self, ops: Ops[A, M], x: A, *, outputs_only: bool) -> A:
        qkv = self.begin(ops, x)
        return self.finish(
            ops, self._whole_norm.alone(ops, qkv) if self._whole_norm else qkv, outputs_only=outputs_only
        )

    def begin(self, ops: Ops[A, M], x: A) -> A:
        return ops.linear(x, self._input)

    def finish(self, ops: Ops[A, M], qkv: A, *, outputs_only: bool) -> A:
        if isinstance(self._layer, Bidirectional):
            mixed = ops.bidirectional_attention(qkv, self._layer)
            return ops.outputs(mixed) if outputs_only else mixed
        return ops.attention(qkv, self._layer, outputs_only=outputs_only)


def _projections(spec: AttentionSpec, prefix: str, hidden: int, heads: range, kv_heads: range) -> list[TensorSlice]:
    """In the order that `Ops.attention` takes: queries, keys, values, and any gates."""
    dim, stride = spec.head_dim, 1 + spec.gated
    queries, keys = spec.heads * stride * dim, spec.kv_heads * dim

    def piece(part: str, own: range, *, turns: bool = False) -> TensorSlice:
        name, rows, offset = f"{prefix}.{part}_proj.weight", queries if part == "q" else keys, 0
        if spec.fused:
            name, rows = f"{prefix}.qkv_proj.weight", queries + 2 * keys
            offset = {"q": 0, "k": queries, "v": queries + keys}[part]
        if turns and spec.rope.paired:
            ranges = [run for head in own for run in turning_order(spec.rope, dim, offset + head * dim)]
        else:
            ranges = [span(own, dim, offset)] if own.step == 1 else [span(range(1), dim, head * dim) for head in own]
        return TensorSlice(name, (rows, hidden), ranges)

    q, *gate = (range(heads.start * stride + i, heads.stop * stride, stride) for i in range(stride))
    k, v = piece("k", kv_heads, turns=True), piece("k" if spec.values_from_keys else "v", kv_heads)
    return [piece("q", q, turns=True), *([k, v] if spec.kv_source is None else ()), *(piece("q", own) for own in gate)]


class _WholeNorm:
    """One mean over all of a token's queries, and one over its keys. With several shards it is a `NormAcross`."""

    def __init__(self, spec: AttentionSpec, context: LayerContext[M], prefix: str) -> None:
        assert spec.whole_norm is not None and not spec.rope.paired and not spec.gated
        dim, split = spec.head_dim, context.shard.mixer
        self._eps, self._shards = spec.whole_norm.eps, split.size
        self._weights = [
            context.norm(spec.whole_norm, f"{prefix}.{x}_norm", count * dim, order=[span(own, dim)])
            for x, count, own in zip("qk", (spec.heads, spec.kv_heads), spec.own_heads(split), strict=True)
        ]

    def alone(self, ops: Ops[A, M], qkv: A) -> A:
        (q_norm, k_norm), (queries, keys) = self._weights, map(len, self._weights)
        q = ops.rms_norm(ops.columns(qkv, 0, queries), q_norm, self._eps)
        k = ops.rms_norm(ops.columns(qkv, queries, queries + keys), k_norm, self._eps)
        return ops.join(q, k, ops.columns(qkv, queries + keys, queries + 2 * keys))

    @property
    def width(self) -> int:
        queries, keys = map(len, self._weights)
        return queries + 2 * keys

    def sums(self, qkv: Tensor) -> Tensor:
        """Shards are of one size, and hold each KV head equally often, so the mean of their means is the whole one."""
        return torch.stack([part.square().mean(1) for part in self._normed(qkv)], dim=1)

    def apply(self, qkv: Tensor, totals: Tensor) -> None:
        for part, mean, weight in zip(self._normed(qkv), (totals / self._shards).T, self._weights, strict=True):
            part *= torch.rsqrt(mean[:, None] + self._eps) * weight

    def _normed(self, qkv: Tensor) -> tuple[Tensor, ...]:
        queries, keys = map(len, self._weights)
        return qkv.tensor_split([queries, queries + keys], dim=1)[:2]
