"""Gated DeltaNet."""

from typing import Generic

from ledgerserve.architectures.layers import DeltaNetSpec
from ledgerserve.architectures.parts import StateShape
from ledgerserve.model_executor.backends.ops import A, DeltaNet, M, Ops
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.layers.recurrent import RecurrentHeads
from ledgerserve.model_executor.weights.loader import TensorSlice, span


class DeltaNetMixer(Generic[M]):
    across = None

    def __init__(self, spec: DeltaNetSpec, context: LayerContext[M], layer: str, in_pool: int) -> None:
        load, hidden, whole, prefix = context.load, context.hidden_size, spec.shape, f"{layer}.linear_attn"
        heads = RecurrentHeads(spec, context.shard.mixer)
        channels = [heads.keys(0), heads.keys(whole.keys), heads.values(2 * whole.keys)]
        if spec.by_key_head:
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
        self._layer = DeltaNet(in_pool, *heads.shared(load, prefix, channels), spec.norm_eps, norm)

    def mix(self, ops: Ops[A, M], x: A, *, outputs_only: bool) -> A:
        mixed = ops.recurrent(ops.linear(x, self._input), self._layer)
        return ops.outputs(mixed) if outputs_only else mixed


def _by_key_head(whole: StateShape, heads: RecurrentHeads, prefix: str, hidden: int) -> list[TensorSlice]:
    """Each key head's q and k are stored with its value heads' v and z; so too b and a."""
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
