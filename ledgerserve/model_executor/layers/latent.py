"""Latent attention. A shard holds some of the heads, and all of what they share: the stored rows and the indexer."""

from typing import Generic

from msgspec.structs import replace

from ledgerserve.architectures.layers import IndexerSpec, LatentSpec
from ledgerserve.model_executor.backends.ops import A, Indexer, Latent, M, Ops
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.layers.rope import turning_order
from ledgerserve.model_executor.weights.loader import Loader, TensorSlice, span


class LatentMixer(Generic[M]):
    across = None

    def __init__(self, spec: LatentSpec, context: LayerContext[M], layer: str, in_pool: int) -> None:
        load, hidden, split = context.load, context.hidden_size, context.shard.mixer
        prefix, heads, self._spec, self._carried = f"{layer}.self_attn", spec.own_heads(split)[0], spec, context.carried
        self._compressor = None
        if spec.query_rank:
            stored = TensorSlice(f"{prefix}.q_a_proj.weight", (spec.query_rank, hidden))
            norm = context.norm(spec.norm, f"{prefix}.q_a_layernorm", spec.query_rank)
            self._compressor = load.matrix(stored, bias=spec.qkv_bias, qkv=True), norm
        size, name = spec.plain_dim + spec.head_dim, f"{prefix}.{'q_b' if spec.query_rank else 'q'}_proj.weight"
        rows = [run for head in heads for run in _turning_last(spec, head * size, spec.plain_dim)]
        self._queries = load.matrix(TensorSlice(name, (spec.heads * size, spec.query_rank or hidden), rows), qkv=True)
        shape, rows = (spec.rank + spec.head_dim, hidden), _turning_last(spec, 0, spec.rank)
        keys = TensorSlice(f"{prefix}.kv_a_proj_with_mqa.weight", shape, rows)
        self._keys = load.matrix(keys, bias=spec.qkv_bias, qkv=True)
        self._indexer = spec.indexer and _Indexer(spec, spec.indexer, context, f"{prefix}.indexer", in_pool + 2)
        absorb, expand = _head_matrices(spec, load, prefix, heads)
        shape, columns = (hidden, spec.heads * spec.value_dim), [span(heads, spec.value_dim)]
        output = TensorSlice(f"{prefix}.o_proj.weight", shape, columns, axis=1)
        self.output = load.matrix(output, bias=spec.output_bias and split.rank == 0)
        self._layer = Latent(
            layer=in_pool,
            heads=len(heads),
            rotary=context.rotary(spec),
            norm=context.norm(spec.norm, f"{prefix}.kv_a_layernorm", spec.rank),
            norm_eps=spec.norm.eps,
            scale=spec.scale or size**-0.5,
            absorb=absorb,
            expand=expand,
            first_position=context.first_position,
            query_scaling=spec.query_scaling,
        )

    def mix(self, ops: Ops[A, M], x: A, *, outputs_only: bool) -> A:
        compressed = x
        if self._compressor:
            matrix, norm = self._compressor
            compressed = ops.rms_norm(ops.linear(x, matrix), norm, self._spec.norm.eps)
        if self._indexer:
            self._carried["chosen"] = self._indexer.choose(ops, x, compressed)
        chosen = self._carried["chosen"] if self._spec.budget else None
        queries, keys = ops.linear(compressed, self._queries), ops.linear(x, self._keys)
        return ops.latent_attention(queries, keys, self._layer, chosen, outputs_only=outputs_only)


def _turning_last(spec: LatentSpec, first: int, plain: int) -> list[range]:
    return [range(first, first + plain), *turning_order(spec.rope, spec.head_dim, first + plain)]


def _head_matrices(spec: LatentSpec, load: Loader[M], prefix: str, heads: range) -> tuple[M, M]:
    """The half of `kv_b_proj` that makes keys is transposed, to take queries instead. GGUF files hold it so."""
    rank, plain, values, count = spec.rank, spec.plain_dim, spec.value_dim, len(heads)
    if load.has(f"{prefix}.k_b_proj.weight"):
        absorb = TensorSlice(f"{prefix}.k_b_proj.weight", (spec.heads * rank, plain), [span(heads, rank)])
        expand = TensorSlice(f"{prefix}.v_b_proj.weight", (spec.heads * values, rank), [span(heads, values)])
        return load.head_matrix(absorb, count), load.head_matrix(expand, count)
    size = plain + values
    absorb, expand = (
        TensorSlice(f"{prefix}.kv_b_proj.weight", (spec.heads * size, rank), [span(half, 1, h * size) for h in heads])
        for half in (range(plain), range(plain, size))
    )
    return load.head_matrix(absorb, count, transposed=True), load.head_matrix(expand, count)


class _Indexer(Generic[M]):
    def __init__(self, of: LatentSpec, spec: IndexerSpec, context: LayerContext[M], prefix: str, in_pool: int) -> None:
        load, hidden, dim, rope = context.load, context.hidden_size, spec.head_dim, replace(of.rope, paired=spec.paired)

        def turning_first(first: int) -> list[range]:
            return [*turning_order(rope, of.head_dim, first), range(first + of.head_dim, first + dim)]

        rows = [run for head in range(spec.heads) for run in turning_first(head * dim)]
        queries = TensorSlice(f"{prefix}.wq_b.weight", (spec.heads * dim, of.query_rank), rows)
        key = TensorSlice(f"{prefix}.wk.weight", (dim, hidden), turning_first(0))
        weights = TensorSlice(f"{prefix}.weights_proj.weight", (spec.heads, hidden))
        self._queries, self._keys = load.matrix(queries, qkv=True), load.matrix(key, weights, qkv=True)
        self._layer = Indexer(
            layer=in_pool,
            heads=spec.heads,
            rotary=context.rotary(of),
            norm=context.norm(of.norm, f"{prefix}.k_norm", dim, order=turning_first(0)),
            norm_bias=load.vector(TensorSlice(f"{prefix}.k_norm.bias", (dim,), turning_first(0))),
            norm_eps=of.norm.eps,
            budget=of.budget,
            first_position=context.first_position,
        )

    def choose(self, ops: Ops[A, M], x: A, compressed: A) -> A:
        return ops.choose_positions(ops.linear(compressed, self._queries), ops.linear(x, self._keys), self._layer)
