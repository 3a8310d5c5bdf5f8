"""`base.Backend` on the library. Python holds all memory but scratch; the library is handed pointers."""

from collections.abc import Callable, Iterable, Sequence
from ctypes import addressof
from functools import partial

import numpy as np
import torch
from msgspec.structs import asdict
from torch import Tensor

from ledgerserve.architectures.layers import SILU, Activation, ExpertsSpec, QueryScaling, RecurrentSpec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import BackendUnavailableError, Draws, Scores
from ledgerserve.model_executor.backends.cpu import native
from ledgerserve.model_executor.backends.cpu.buffers import Buffers, Results
from ledgerserve.model_executor.backends.cpu.codes import has_kernels
from ledgerserve.model_executor.backends.cpu.kv import StripPool
from ledgerserve.model_executor.backends.cpu.native import Format, Matrix, Op, OpKind, RowKind, address, check, rows_of
from ledgerserve.model_executor.backends.cpu.packer import Packer, all_outputs, described
from ledgerserve.model_executor.backends.cpu.replay import SLICE_TOKENS, Replay
from ledgerserve.model_executor.backends.cpu.trace import Activations, Exchange, Normed, Trace, Value
from ledgerserve.model_executor.backends.host import HostBackend
from ledgerserve.model_executor.backends.low_rank import LowRank
from ledgerserve.model_executor.backends.ops import (
    Attention,
    Batch,
    Bidirectional,
    DeltaNet,
    Experts,
    Indexer,
    Ints,
    Latent,
    Mamba2,
    RunPass,
)
from ledgerserve.model_executor.host_memory import usable_cpus
from ledgerserve.model_executor.weights.weight import Encoding, Weight
from ledgerserve.protocol.errors import ConfigError


class CpuBackend(HostBackend[Activations, Matrix]):
    name, deterministic = "cpu", True
    _trace: Trace

    def __init__(self, config: Config, spec: ModelSpec) -> None:
        isa, threads = _choose_isa(config.cpu_isa), config.cpu_threads or usable_cpus()
        for head_dim in (shape.head_dim for shape in spec.kv):
            if head_dim > native.MAX_HEAD_DIM or head_dim % 2:
                raise BackendUnavailableError(
                    f"The cpu back end takes heads of an even size up to {native.MAX_HEAD_DIM}, and this model's have "
                    f"{head_dim} elements. Use --kernel-backend reference."
                )
        self._engine = native.KernelEngine(isa, threads)
        self._library, self._handle = self._engine.library, self._engine.handle
        self._state_shape, self._page_size = spec.state, config.page_size
        self._unquantized = unquantized = Format.FLOAT32 if spec.dtype == "float32" else Format.INT16
        self._format = Format.INT8 if spec.rounding(config) == "int8" else unquantized
        self.kv_dtype = unquantized.name.lower() if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
        self._kv = StripPool(spec.kv, self.kv_dtype, config.page_size)
        if spec.shard.grid and spec.kv:
            self._kv.check_page_size("for --enable-phase-flip")
        super().__init__(spec, self._kv)
        self._packer = Packer(self._engine, self._arena, precise=spec.dtype == "float32" or _magnifies_rounding(spec))
        self.adapter_dtype = torch.float32 if spec.dtype == "float32" else torch.int16
        self._buffers = Buffers(SLICE_TOKENS)
        self._kept: list[object] = []  # What operations point to.
        self._logits: dict[int, Results] = {}  # By the head's width.
        self._cap = _activation(Activation("capped", spec.logits_cap)) if spec.logits_cap else native.Activation()
        self.detail = f"{isa}, {threads} thread{'s' * (threads > 1)}"
        self.processor = isa

    def keeps(self, encoding: Encoding) -> bool:
        return has_kernels(encoding)

    def matrix_bytes(self, outputs: int, inputs: int, encoding: Encoding | None = None) -> int:
        return self._packer.bytes(self._format, outputs, inputs, encoding)

    def router_bytes(self, outputs: int, inputs: int, *, float32: bool = False) -> int:
        return self._packer.bytes(Format.FLOAT32 if float32 else self._unquantized, outputs, inputs)

    def router_matrix(self, weight: Tensor, bias: Tensor | None = None, *, float32: bool = False) -> Matrix:
        return self._packer.pack(Format.FLOAT32 if float32 else self._unquantized, 1, [weight], None, bias)

    def matrix(self, weight: Weight, bias: Tensor | None) -> Matrix:
        return self._packer.pack(self._format, 1, [weight], None, bias)

    def mixed_matrix(self, weights: Sequence[Weight], bias: Tensor | None) -> Matrix:
        return self._packer.pack_mixed(self._format, weights, bias)

    def qkv_matrix(self, weights: Sequence[Weight], bias: Tensor | None) -> Matrix:
        return Packer(self._engine, self._arena, precise=True).pack_mixed(self._format, weights, bias)

    def gated_matrix(self, gate: Weight, up: Weight, gate_bias: Tensor | None, up_bias: Tensor | None) -> Matrix:
        return self._packer.pack(self._format, 1, [gate], [up], gate_bias, up_bias)

    def expert_matrix(
        self, count: int, weights: Iterable[Weight], ups: Iterable[Weight] | None, biases: Tensor | None = None
    ) -> Matrix:
        halves = () if biases is None else biases.chunk(1 if ups is None else 2, dim=1)
        return self._packer.pack(self._format, count, weights, ups, *(half.flatten() for half in halves))

    def adapted(self, matrix: Matrix, low_ranks: Sequence[LowRank]) -> Matrix:
        assert len(low_ranks) <= native.MOST_LOW_RANKS
        table, copy = (native.LowRank * len(low_ranks))(*map(described, low_ranks)), Matrix.from_buffer_copy(matrix)
        self._kept.append(table)
        copy.low_ranks, copy.low_rank_count = addressof(table), len(table)
        return copy

    def _keep(self, vector: Tensor | None) -> int | None:
        if vector is None:
            return None
        self._kept.append(vector)
        return vector.data_ptr()

    def _move_kv(self, moves: dict[int, int], group: int) -> None:
        for row, shape in enumerate(self.kv_shapes):
            if shape.group == group:
                self._kv.move(row, moves)

    def kv_views(self, row: int) -> list[Tensor]:
        return [self._kv.by_page(row)]

    def embed(self, table: Matrix, scale: float = 1.0) -> Activations:
        return self._trace.add(Op(OpKind.EMBED, scale=scale, matrix=table), Value(table.inputs, RowKind.TOKENS))

    def look_up(self, table: Matrix, which: int) -> Activations:
        op = Op(OpKind.LOOK_UP, scale=1.0, matrix=table, which=which)
        return self._trace.add(op, Value(table.inputs, RowKind.TOKENS))

    def fed(self, width: int) -> Activations:
        return self._trace.add(Op(OpKind.FED), Value(width, RowKind.TOKENS))

    def rms_norm(self, x: Activations, weight: Tensor, eps: float) -> Activations:
        return Normed(self._trace.settle(x), native.Norm(self._keep(weight), eps))

    def layer_norm(self, x: Activations, weight: Tensor, bias: Tensor, eps: float) -> Activations:
        x = self._trace.settle(x)
        op = Op(OpKind.LAYER_NORM, norm=native.Norm(self._keep(weight), eps), norm_bias=self._keep(bias))
        return self._trace.add(op, Value(x.width, x.rows), input=x)

    def linear(self, x: Activations, matrix: Matrix, residual: Activations | None = None) -> Activations:
        value, norm = _with_norm(x)
        op = Op(OpKind.LINEAR, norm=norm, matrix=matrix)
        return self._trace.add(op, Value(all_outputs(matrix), value.rows), input=value, residual=residual)

    def activate(self, x: Activations, matrix: Matrix, activation: Activation = SILU) -> Activations:
        value, norm = _with_norm(x)
        op = Op(OpKind.LINEAR, norm=norm, matrix=matrix, activation=_activation(activation))
        return self._trace.add(op, Value(all_outputs(matrix), value.rows), input=value)

    def add(self, x: Activations, y: Activations, scale: Tensor | None = None) -> Activations:
        return self._in_place(Op(OpKind.ADD, factor=self._keep(scale)), x, y)

    def multiply(self, x: Activations, y: Activations) -> Activations:
        return self._in_place(Op(OpKind.MULTIPLY), x, y)

    def _in_place(self, op: Op, x: Activations, y: Activations) -> Activations:
        x, y = self._trace.settle(x), self._trace.settle(y)
        assert (x.width, x.rows) == (y.width, y.rows)
        return self._trace.add(op, Value(x.width, x.rows), residual=x, input=y)

    def columns(self, x: Activations, start: int, stop: int) -> Activations:
        x = self._trace.settle(x)
        assert 0 <= start < stop <= x.width
        return self._trace.add(Op(OpKind.COLUMNS, column=start), Value(stop - start, x.rows), input=x)

    def join(self, *parts: Activations) -> Activations:
        joined, *others = map(self._trace.settle, parts)
        for part in others:
            assert part.rows == joined.rows
            op, result = Op(OpKind.JOIN, column=joined.width), Value(joined.width + part.width, part.rows)
            joined = self._trace.add(op, result, input=joined, shared=part)
        return joined

    def attention(self, qkv: Activations, layer: Attention, *, outputs_only: bool = False) -> Activations:
        shape = self.kv_shapes[layer.layer]
        attention = native.Attention(
            kv=address(self._kv.lines(layer.layer)[0]),
            inverse_frequencies=self._keep(layer.rotary.inverse_frequencies),
            axes=self._keep(layer.rotary.axes),
            q_norm=native.Norm(self._keep(layer.q_norm), layer.norm_eps),
            k_norm=native.Norm(self._keep(layer.k_norm), layer.norm_eps),
            sinks=self._keep(layer.sinks),
            query_scaling=_query_scaling(layer.query_scaling),
            cap=layer.cap,
            rotary_scale=layer.rotary.scale,
            scale=layer.scale,
            rotary_pairs=len(layer.rotary.inverse_frequencies),
            heads=layer.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            window=layer.window,
            chunk=layer.chunk,
            first_position=layer.first_position,
            gated=layer.gated,
            value_norm=layer.value_norm,
            stores=layer.stores,
            group=shape.group,
            strips=self._kv.strips(layer.layer),
            kv_format=self._kv.format,
        )
        result = Value(layer.heads * shape.head_dim, RowKind.OUTPUTS if outputs_only else RowKind.TOKENS)
        return self._trace.add(Op(OpKind.ATTENTION, attention=attention), result, input=qkv)

    def bidirectional_attention(self, qkv: Activations, layer: Bidirectional) -> Activations:
        assert layer.head_dim <= native.MAX_HEAD_DIM and layer.head_dim % 2 == 0
        attention = native.Attention(
            scale=layer.scale,
            rotary_pairs=layer.rotary_pairs,
            heads=layer.heads,
            kv_heads=layer.kv_heads,
            head_dim=layer.head_dim,
            kv_format=self._unquantized,
        )
        op = Op(OpKind.BIDIRECTIONAL, attention=attention, which=layer.in_spans)
        return self._trace.add(op, Value(layer.heads * layer.head_dim, RowKind.TOKENS), input=qkv)

    def latent_attention(
        self,
        queries: Activations,
        keys: Activations,
        layer: Latent[Matrix],
        chosen: Activations | None = None,
        *,
        outputs_only: bool = False,
    ) -> Activations:
        attention = self._over_keys(layer.layer + 1, layer)
        attention.scale, attention.query_scaling = layer.scale, _query_scaling(layer.query_scaling)
        budget = 0 if chosen is None else self._trace.settle(chosen).width
        latent = native.Latent(layer.absorb, layer.expand, address(self._kv.lines(layer.layer)[0]), budget=budget)
        result = Value(layer.heads * layer.expand.outputs, RowKind.OUTPUTS if outputs_only else RowKind.TOKENS)
        op = Op(OpKind.LATENT, attention=attention, latent=latent)
        return self._trace.add(op, result, input=queries, keys=keys, chosen=chosen)

    def choose_positions(self, queries: Activations, keys: Activations, layer: Indexer) -> Activations:
        latent = native.Latent(norm_bias=self._keep(layer.norm_bias), budget=layer.budget)
        op = Op(OpKind.CHOOSE, attention=self._over_keys(layer.layer, layer), latent=latent)
        return self._trace.add(op, Value(layer.budget, RowKind.TOKENS), input=queries, keys=keys)

    def _over_keys(self, row: int, layer: Latent[Matrix] | Indexer) -> native.Attention:
        return native.Attention(
            kv=address(self._kv.lines(row)[0]),
            inverse_frequencies=self._keep(layer.rotary.inverse_frequencies),
            k_norm=native.Norm(self._keep(layer.norm), layer.norm_eps),
            rotary_scale=layer.rotary.scale,
            rotary_pairs=len(layer.rotary.inverse_frequencies),
            heads=layer.heads,
            head_dim=self.kv_shapes[row].head_dim,
            first_position=layer.first_position,
            kv_format=self._kv.format,
        )

    def recurrent(self, x: Activations, layer: DeltaNet | Mamba2) -> Activations:
        shape = self._state_shape
        assert shape is not None
        vectors = layer.conv, layer.conv_bias, layer.dt_bias, layer.rate
        recurrence = native.Recurrence(
            self._states.inputs[layer.layer].data_ptr(),
            self._states.matrices[layer.layer].data_ptr(),
            *map(self._keep, vectors),
            skip=self._keep(layer.skip) if isinstance(layer, Mamba2) else None,
            norm=native.Norm(self._keep(layer.norm), layer.norm_eps),
            key_heads=shape.key_heads,
            value_heads=shape.value_heads,
            key_dim=shape.key_dim,
            value_dim=shape.value_dim,
            conv_width=shape.conv_width,
        )
        op = Op(OpKind.RECURRENT, recurrence=recurrence)
        return self._trace.add(op, Value(shape.values, RowKind.TOKENS), input=x)

    def experts(
        self,
        x: Activations,
        scores: Activations,
        layer: Experts[Matrix],
        residual: Activations | None,
        shared: Activations | None,
    ) -> Activations:
        value, norm = _with_norm(x)
        own, record = layer.own or range(layer.count), self.expert_choices.get(layer.index)
        experts = native.Experts(
            gate_up=layer.gate_up,
            down=layer.down,
            count=layer.count,
            chosen=layer.chosen,
            own_first=own.start,
            own_count=len(own),
            routing=native.Routing(**asdict(layer.routing)),
            choice_bias=self._keep(layer.choice_bias),
            scales=self._keep(layer.scales),
            record=self._keep(record),
            record_rows=0 if record is None else len(record),
        )
        op = Op(OpKind.EXPERTS, norm=norm, activation=_activation(layer.activation), experts=experts)
        result = Value(value.width, value.rows)
        return self._trace.add(op, result, input=value, scores=scores, residual=residual, shared=shared)

    def exchange(self, x: Activations, function: Exchange, *, same_rows: bool = True) -> Activations:
        value = self._trace.settle(x)
        assert value.rows != RowKind.OUTPUTS, "an exchange takes a row for each token"
        other_rows = RowKind.EXCHANGED if value.rows == RowKind.TOKENS else RowKind.TOKENS
        return self._trace.add_exchange(value, function, value.rows if same_rows else other_rows)

    def outputs(self, x: Activations) -> Activations:
        value = self._trace.settle(x)
        return self._trace.add(Op(OpKind.SELECT), Value(value.width, RowKind.OUTPUTS), input=value)

    def compile(self, forward: Callable[[], Activations]) -> RunPass:
        return self._compile(forward, is_fed=False)

    def compile_fed(self, forward: Callable[[], Activations]) -> RunPass:
        return self._compile(forward, is_fed=True)

    def _compile(self, forward: Callable[[], Activations], *, is_fed: bool) -> RunPass:
        self._trace = Trace()
        result = self._trace.settle(forward())
        replay = Replay(self._engine, self._buffers, self._trace, result, self._page_size, is_fed=is_fed)
        # The pass points into memory that the back end owns, so it must keep the back end alive.
        return partial(self._run, replay)

    def _run(self, replay: Replay, batch: Batch) -> Tensor:
        return replay.run(batch)

    def logits(self, hidden: Tensor, head: Matrix, adapters: Ints | None = None) -> Tensor:
        count, width = hidden.shape[0], head.outputs
        if width not in self._logits:
            self._logits[width] = Results(width)
        logits, rows = self._logits[width].first(count)
        op = Op(OpKind.LINEAR, width=width, result=rows, input=rows_of(hidden), matrix=head, activation=self._cap)
        op.adapters = address(adapters) if head.low_ranks else None
        check(self._library.ls_linear(self._handle, op, count))
        return logits

    def sample(self, logits: Tensor, draws: Draws) -> Ints:
        rows, vocab = logits.shape
        tokens = np.empty(rows, np.int32)
        pointers = native.Draws(*map(address, draws))
        self._library.ls_sample(self._handle, rows_of(logits), rows, vocab, pointers, address(tokens))
        return tokens

    def logprobs(self, logits: Tensor, ids: Ints, top: int) -> Scores:
        rows, vocab = logits.shape
        scores = Scores(
            np.empty(ids.shape, np.float32), np.empty((rows, top), np.int32), np.empty((rows, top), np.float32)
        )
        ids = np.ascontiguousarray(ids)
        pointers = native.Scores(address(ids), *map(address, scores), ids.shape[1], top)
        check(self._library.ls_logprobs(self._handle, rows_of(logits), rows, vocab, pointers))
        return scores


def _magnifies_rounding(spec: ModelSpec) -> bool:
    """A recurrent state sums errors, and a router turns one into another expert, on any rank of a pipeline."""
    return any(isinstance(layer.mixer, RecurrentSpec) or isinstance(layer.mlp, ExpertsSpec) for layer in spec.layers)


def _query_scaling(scaling: QueryScaling | None) -> native.QueryScaling:
    return native.QueryScaling(**asdict(scaling) if scaling else {})


def _activation(activation: Activation) -> native.Activation:
    return native.Activation(native.ActivationKind[activation.kind.upper()], activation.limit, activation.slope)


def _with_norm(x: Activations) -> Normed:
    return x if isinstance(x, Normed) else Normed(x, native.Norm())


def _choose_isa(asked: str) -> str:
    supported = native.supported_isas()
    if asked not in ("auto", *supported):
        raise ConfigError(f"This processor cannot run --cpu-isa {asked}. Give one of auto, {', '.join(supported)}.")
    return supported[0] if asked == "auto" else asked
