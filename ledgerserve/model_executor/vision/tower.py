"""A vision tower's weights, as short passes that each start from `Batch.fed`. Every rank of a stage has all of it."""

from dataclasses import replace
from typing import Generic

from torch import Tensor

from ledgerserve.architectures.layers import Activation
from ledgerserve.architectures.parts import Shard
from ledgerserve.architectures.vision.spec import Merger, TowerNorm, VisionSpec
from ledgerserve.model_executor.backends.ops import A, Bidirectional, M, Ops
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.layers.mlp import DenseMlp
from ledgerserve.model_executor.weights.loader import Loader, TensorSlice

_GELU = Activation("gelu")


class Tower(Generic[M]):
    def __init__(self, spec: VisionSpec, hidden_size: int, load: Loader[M]) -> None:
        self.spec, width, size = spec, spec.width, spec.patch_size
        kernel = TensorSlice(f"{spec.patches}.weight", (width, 3, *[spec.frames] * (spec.frames > 0), size, size))
        self._patches = load.flat_matrix(kernel, bias=spec.patch_bias)
        self.positions: Tensor | None = None
        if spec.positions:
            self.positions = load.vector(TensorSlice(f"{spec.positions}.weight", (spec.positions_side**2, width)))
        self.layers = [TowerBlock(spec, index, load) for index in range(spec.depth)]
        self.merger = TokenMerger(spec, spec.merger, hidden_size, load)
        self.early_mergers = {at: TokenMerger(spec, one, hidden_size, load) for at, one in spec.early_mergers.items()}

    def embed(self, ops: Ops[A, M]) -> A:
        return ops.linear(ops.fed(self.spec.patch_values), self._patches)


class TowerBlock(Generic[M]):
    def __init__(self, tower: VisionSpec, index: int, load: Loader[M]) -> None:
        spec, prefix, width, dim = tower.layer, f"{tower.layers}.{index}", tower.width, tower.width // tower.heads
        self._width, self._norms = width, [_Norm(norm, f"{prefix}.", width, load) for norm in spec.norms]
        qkv = (TensorSlice(f"{prefix}.{name}.weight", (3 * width // len(spec.qkv), width)) for name in spec.qkv)
        self._qkv = load.matrix(*qkv, bias=True, qkv=True)
        self._output = load.matrix(TensorSlice(f"{prefix}.{spec.output}.weight", (width, width)), bias=True)
        self._attention = Bidirectional(
            heads=tower.heads,
            kv_heads=tower.heads,
            head_dim=dim,
            scale=dim**-0.5,
            rotary_pairs=dim // 2 if tower.rope_theta else 0,
            in_spans=tower.is_windowed(index),
        )
        self._mlp = DenseMlp(spec.mlp, LayerContext(load, width, Shard()), prefix)

    def transform(self, ops: Ops[A, M]) -> A:
        x = ops.fed(self._width)
        return self._mlp.forward(ops, self._norms[1].apply(ops, x), x)

    def attend(self, ops: Ops[A, M]) -> A:
        x = ops.fed(self._width)
        qkv = ops.linear(self._norms[0].apply(ops, x), self._qkv)
        return ops.linear(ops.bidirectional_attention(qkv, self._attention), self._output, x)

    # The same in three passes.

    def project(self, ops: Ops[A, M]) -> A:
        return ops.linear(self._norms[0].apply(ops, ops.fed(self._width)), self._qkv)

    def attend_one_head(self, ops: Ops[A, M]) -> A:
        head = replace(self._attention, heads=1, kv_heads=1)
        return ops.bidirectional_attention(ops.fed(3 * head.head_dim), head)

    def add_attention(self, ops: Ops[A, M]) -> A:
        """It is fed the layer's input, and then the results of the heads."""
        both, width = ops.fed(2 * self._width), self._width
        return ops.linear(ops.columns(both, width, 2 * width), self._output, ops.columns(both, 0, width))


class TokenMerger(Generic[M]):
    """The patches are merged between its two passes."""

    def __init__(self, tower: VisionSpec, spec: Merger, hidden_size: int, load: Loader[M]) -> None:
        self.spec, self._width, self._merged_width = spec, tower.width, tower.merged_width(spec)
        self._before = _Norm(spec.before, "", tower.width, load) if spec.before else None
        self._after = _Norm(spec.after, "", self._merged_width, load) if spec.after else None
        self._matrices: list[M] = []
        for name in spec.matrices:
            shape = (hidden_size if name == spec.matrices[-1] else self._merged_width, self._merged_width)
            if spec.transposed:
                self._matrices.append(load.flat_matrix(TensorSlice(name, shape[::-1], transposed=True)))
            else:
                self._matrices.append(load.matrix(TensorSlice(name, shape), bias=spec.bias))

    def of_patches(self, ops: Ops[A, M]) -> A:
        x = ops.fed(self._width)
        return self._before.apply(ops, x) if self._before else x

    def of_tokens(self, ops: Ops[A, M]) -> A:
        x = ops.fed(self._merged_width)
        x = self._after.apply(ops, x) if self._after else x
        for matrix in self._matrices[:-1]:
            x = ops.activate(x, matrix, _GELU)
        return ops.linear(x, self._matrices[-1])


class _Norm:
    def __init__(self, spec: TowerNorm, prefix: str, width: int, load: Loader[M]) -> None:
        stored = TensorSlice(f"{prefix}{spec.module}.weight", (width,))
        self._weight, self._eps = load.vector(stored, lambda weight: weight + spec.offset), spec.eps
        self._bias = None if spec.rms else load.vector(stored.bias)

    def apply(self, ops: Ops[A, M], x: A) -> A:
        if self._bias is None:
            return ops.rms_norm(x, self._weight, self._eps)
        return ops.layer_norm(x, self._weight, self._bias, self._eps)
