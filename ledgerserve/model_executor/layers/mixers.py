"""The parts of a layer that mix tokens. Each holds its shard's heads, so its `output` gives a part of a sum."""

from functools import partial
from typing import Generic

import torch
from torch import Tensor

from ledgerserve.architectures.parts import Recurrence, Split
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.ops import A, Attention, DeltaNet, M, Mamba2, Ops, Rotary
from ledgerserve.model_executor.layers.collectives import Collectives
from ledgerserve.model_executor.weights.loader import Loader, TensorSlice, span


def norm_weight(spec: ModelSpec, load: Loader[M], module: str, size: int, scale: float = 1.0) -> Tensor:
    return load.vector(TensorSlice(f"{module}.weight", (size,)), lambda weight: (weight + spec.norm_offset) * scale)


class AttentionMixer(Generic[M]):
    def __init__(self, spec: ModelSpec, load: Loader[M], prefix: str, layer: int, rotary: Rotary, window: int) -> None:
        split, hidden, dim, gated = spec.shard.mixer, spec.hidden_size, spec.head_dim, spec.gated_attention
        heads, kv_heads = (
            split.part(spec.heads, "attention heads"),
            split.part(spec.kv_heads, "KV heads", replicate=True),
        )
        q = TensorSlice(f"{prefix}.q_proj.weight", (spec.heads * dim * (1 + gated), hidden), [span(heads, dim)])
        kv = [
            TensorSlice(f"{prefix}.{x}_proj.weight", (spec.kv_heads * dim, hidden), [span(kv_heads, dim)]) for x in "kv"
        ]
        gate = []
        if gated:  # Each head's query is stored with its gate after it.
            q, *gate = (q._replace(ranges=[span(range(1), dim, (2 * h + i) * dim) for h in heads]) for i in (0, 1))
        self._input = load.matrix(q, *kv, *gate, bias=spec.qkv_bias)
        output = TensorSlice(f"{prefix}.o_proj.weight", (hidden, spec.heads * dim), [span(heads, dim)], axis=1)
        self.output = load.matrix(output, bias=spec.output_bias and split.rank == 0)
        q_norm, k_norm = (norm_weight(spec, load, f"{prefix}.{x}_norm", dim) if spec.qk_norm else None for x in "qk")
        scale = spec.attention_scale or dim**-0.5
        self._layer = Attention(layer, rotary, q_norm, k_norm, spec.norm_eps, scale, window, gated=gated)

    def mix(self, ops: Ops[A, M], x: A, collectives: Collectives | None, *, outputs_only: bool) -> A:
        return ops.attention(ops.linear(x, self._input), self._layer, outputs_only=outputs_only)


class _Heads:
    """A shard's recurrent heads."""

    def __init__(self, whole: Recurrence, split: Split) -> None:
        self._whole = whole
        self.of_values = split.part(whole.value_heads, "recurrent heads")
        self.of_keys = split.part(whole.key_heads, "recurrent key heads or groups", replicate=True)

    def values(self, offset: int = 0) -> range:
        return span(self.of_values, self._whole.value_dim, offset)

    def keys(self, offset: int) -> range:
        return span(self.of_keys, self._whole.key_dim, offset)

    def scalars(self, name: str) -> TensorSlice:
        return TensorSlice(name, (self._whole.value_heads,), [self.of_values])

    def shared(self, load: Loader[M], prefix: str, channels: list[range]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The tensors of `Recurrent`. `channels` are where q, k and v lie among those that are stored."""
        conv = TensorSlice(f"{prefix}.conv1d.weight", (self._whole.channels, 1, self._whole.conv_width), channels)
        return (
            load.vector(conv, lambda taps: taps[:, 0].T),
            load.vector(conv.bias) if self._whole.conv_bias else load.constant(torch.zeros(conv.kept[0])),
            load.vector(self.scalars(f"{prefix}.dt_bias")),
            load.vector(self.scalars(f"{prefix}.A_log"), lambda log: -log.exp()),
        )


class DeltaNetMixer(Generic[M]):
    def __init__(self, spec: ModelSpec, whole: Recurrence, load: Loader[M], prefix: str, layer: int) -> None:
        heads, hidden = _Heads(whole, spec.shard.mixer), spec.hidden_size
        channels = [heads.keys(0), heads.keys(whole.keys), heads.values(2 * whole.keys)]
        if spec.model_type == "qwen3_next":
            slices = _by_key_head(whole, heads, prefix, hidden)
        else:
            slices = [
                TensorSlice(f"{prefix}.in_proj_qkv.weight", (whole.channels, hidden), channels),
                TensorSlice(f"{prefix}.in_proj_z.weight", (whole.values, hidden), [heads.values()]),
                *(
                    TensorSlice(f"{prefix}.in_proj_{x}.weight", (whole.value_heads, hidden), [heads.of_values])
                    for x in "ab"
                ),
            ]
        self._input = load.matrix(*slices)
        self.output = load.matrix(
            TensorSlice(f"{prefix}.out_proj.weight", (hidden, whole.values), [heads.values()], axis=1)
        )
        norm = load.vector(TensorSlice(f"{prefix}.norm.weight", (whole.value_dim,)))
        self._layer = DeltaNet(layer, *heads.shared(load, prefix, channels), spec.norm_eps, norm)

    def mix(self, ops: Ops[A, M], x: A, collectives: Collectives | None, *, outputs_only: bool) -> A:
        mixed = ops.recurrent(ops.linear(x, self._input), self._layer)
        return ops.outputs(mixed) if outputs_only else mixed


def _by_key_head(whole: Recurrence, heads: _Heads, prefix: str, hidden: int) -> list[TensorSlice]:
    """Qwen3-Next stores, for one key head after the other, its q and k and its value heads' v and z; so too b and a."""
    sharing, key, value = whole.value_heads // whole.key_heads, whole.key_dim, whole.value_dim
    stride, places = 2 * (key + sharing * value), [divmod(head, sharing) for head in heads.of_values]
    qk = [span(range(i, i + 1), key, group * stride) for i in (0, 1) for group in heads.of_keys]
    vz = [
        span(range(i, i + 1), value, group * stride + 2 * key + z * sharing * value)
        for z in (0, 1)
        for group, i in places
    ]
    ab = [span(range(i, i + 1), 1, (2 * group + a) * sharing) for a in (1, 0) for group, i in places]
    return [
        TensorSlice(f"{prefix}.in_proj_qkvz.weight", (whole.key_heads * stride, hidden), qk + vz),
        TensorSlice(f"{prefix}.in_proj_ba.weight", (2 * whole.value_heads, hidden), ab),
    ]


class Mamba2Mixer(Generic[M]):
    def __init__(self, spec: ModelSpec, whole: Recurrence, load: Loader[M], prefix: str, layer: int) -> None:
        split, hidden = spec.shard.mixer, spec.hidden_size
        heads = _Heads(whole, split)

        def channels(offset: int) -> list[range]:
            """They are stored as v, k, q."""
            return [
                heads.keys(offset + whole.values + whole.keys),
                heads.keys(offset + whole.values),
                heads.values(offset),
            ]

        # The projection is stored as z, the channels, a.
        a = whole.values + whole.channels
        ranges = [*channels(whole.values), heads.values(), span(heads.of_values, 1, a)]
        projection = TensorSlice(f"{prefix}.in_proj.weight", (a + whole.value_heads, hidden), ranges)
        self._input = load.matrix(projection, bias=whole.projection_bias)
        output = TensorSlice(f"{prefix}.out_proj.weight", (hidden, whole.values), [heads.values()], axis=1)
        self.output = load.matrix(output, bias=whole.projection_bias and split.rank == 0)
        self._norm = load.vector(TensorSlice(f"{prefix}.norm.weight", (whole.values,), [heads.values()]))
        self._whole, self._group = whole, heads.of_keys.start
        skip, norm = load.vector(heads.scalars(f"{prefix}.D")), self._norm if split.size <= whole.key_heads else None
        self._layer = Mamba2(layer, *heads.shared(load, prefix, channels(0)), spec.norm_eps, skip, norm)

    def mix(self, ops: Ops[A, M], x: A, collectives: Collectives | None, *, outputs_only: bool) -> A:
        mixed = ops.recurrent(ops.linear(x, self._input), self._layer)
        if self._layer.norm is None:
            assert collectives is not None
            mixed = ops.exchange(mixed, partial(self._norm_across_ranks, collectives))
        return ops.outputs(mixed) if outputs_only else mixed

    def _norm_across_ranks(self, collectives: Collectives, y: Tensor) -> Tensor:
        """With fewer groups than ranks, each rank has only a part of what one mean is taken over."""
        squares = y.new_zeros(len(y), self._whole.key_heads)
        squares[:, self._group] = y.square().sum(1)
        mean = collectives.all_reduce(squares)[:, self._group, None] / (self._whole.values // self._whole.key_heads)
        return y * torch.rsqrt(mean + self._layer.norm_eps) * self._norm
