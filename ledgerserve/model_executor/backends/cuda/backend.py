"""`base.Backend` on a GPU. Activations are contiguous tensors of the weights' type, and nothing here waits."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ledgerserve.architectures.layers import SILU, Activation, LatentSpec
from ledgerserve.architectures.parts import KvShape
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import MOST_TOKENS, Backend, Draws, Mark, Scores, move_rows
from ledgerserve.model_executor.backends.cuda.attention_choice import choose_flashinfer, flashinfer_lacks
from ledgerserve.model_executor.backends.cuda.device import Device
from ledgerserve.model_executor.backends.cuda.kernels import (
    bidirectional,
    experts,
    indexer,
    kv,
    latent,
    linear,
    low_rank,
    recurrent,
    rows,
    sampling,
)
from ledgerserve.model_executor.backends.cuda.kernels.attention import TritonAttention, tiling
from ledgerserve.model_executor.backends.cuda.packing import Matrix, StoredWeight, can_pack, packed_bytes, store_weights
from ledgerserve.model_executor.backends.cuda.passes import Pass, PassTraits, Stager, graph_sizes
from ledgerserve.model_executor.backends.cuda.pools import KvPool, StatePool
from ledgerserve.model_executor.backends.cuda.regions import Region
from ledgerserve.model_executor.backends.cuda.tables import DeviceBatch, Paging, adapter_tiles
from ledgerserve.model_executor.backends.low_rank import BASE, LowRank
from ledgerserve.model_executor.backends.ops import (
    Attention,
    Bidirectional,
    DeltaNet,
    Experts,
    Indexer,
    Ints,
    Latent,
    Mamba2,
    RunPass,
)
from ledgerserve.model_executor.memory_plan import step_tokens
from ledgerserve.model_executor.weights.checkpoint import TORCH_DTYPES
from ledgerserve.model_executor.weights.weight import Encoding, Weight
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import FULL, WINDOW

_RECENT_TOKENS = 2**20  # Far more than the steps in flight can sample.
_HEADROOM_BYTES = 256 * 2**20  # For kernels that load late, and for batches that fragment memory in other ways.


class CudaBackend(Backend[Tensor, Matrix]):
    name, asynchronous = "cuda", True
    _step: DeviceBatch
    _adapter_tiles: Tensor  # Of the rows that the pass has come to: all tokens, and at its end only the outputs.

    def __init__(self, config: Config, spec: ModelSpec, device: Device) -> None:
        self._config, self._spec, self.kv_shapes, self._device = config, spec, spec.kv, device
        self._dtype, self.kv_dtype = TORCH_DTYPES[spec.dtype], _kv_dtype(config, spec)
        kv_dtype = torch.uint8 if self.kv_dtype == "fp8_e4m3" else self._dtype
        self.device, self.dedicated_memory = device.torch.type, device.torch.type == "cuda"
        self.deterministic = config.enable_deterministic_inference
        self.weights = device.region()
        self.adapter_dtype, self._adapter_slots = self._dtype, config.adapter_slots
        self._adapters = [device.region()] if config.enable_lora else []
        self.kv = KvPool(device, spec.kv, config.page_size, kv_dtype)
        self.states = None if spec.state is None else StatePool(device, spec.state)
        self.kv_row_bytes = self.kv.row_bytes
        self._peak_bytes = 0  # What torch held after the largest step.
        self._page_rows: list[tuple[Region, Tensor, int]] = []
        sizes = [] if config.disable_cuda_graph else graph_sizes(config.max_running_requests)
        self._tiles = tiles = [_tile_tokens(spec, group) for group in spec.groups]
        self._triton = TritonAttention(tiles, device.processors, deterministic=self.deterministic)
        has = bool(spec.rotary_axes), self._adapter_slots
        paging = [
            Paging(group, config.page_size, tiles[group], spec.window if group == WINDOW else None, *has)
            for group in spec.groups
        ]
        self._stager = Stager(device, paging, sizes, spec.context_length)
        self._flashinfer, self.warnings = choose_flashinfer(config, spec, self._stager, self.kv)
        self.attention_backend = "triton" if self._flashinfer is None else "flashinfer"
        self.detail = f"{device.name}, {self.attention_backend} attention, {len(sizes) or 'no'} graphs"
        self.processor = device.name
        self._passes: dict[Callable[[], Tensor], Pass] = {}
        self._traits: PassTraits | None = None  # While a pass is tried on scratch memory.
        # A ring of the tokens sampled last. Placeholder token ~i means entry i.
        self._recent = torch.zeros(_RECENT_TOKENS, dtype=torch.int32, device=device.torch)
        self._recent_end = 0

    # Loading and memory.

    def keeps(self, encoding: Encoding) -> bool:
        return can_pack(encoding)

    def matrix_bytes(self, outputs: int, inputs: int, encoding: Encoding | None = None) -> int:
        return packed_bytes(outputs, inputs, encoding) if encoding else outputs * inputs * self._dtype.itemsize

    def vector(self, values: Tensor) -> Tensor:
        return self.store(values.float())

    def matrix(self, weight: Weight, bias: Tensor | None) -> Matrix:
        return self.mixed_matrix([weight], bias)

    def mixed_matrix(self, weights: Sequence[Weight], bias: Tensor | None) -> Matrix:
        return Matrix(tuple(self._stack(1, [weight]) for weight in weights), self._bias(bias))

    def router_matrix(self, weight: Tensor, bias: Tensor | None = None, *, float32: bool = False) -> Matrix:
        if not float32:
            return self.matrix(weight, bias)
        stored = store_weights(self.weights, torch.float32, 1, [weight])
        return Matrix((stored,), None if bias is None else self.vector(bias))

    def gated_matrix(self, gate: Weight, up: Weight, gate_bias: Tensor | None, up_bias: Tensor | None) -> Matrix:
        bias = None if gate_bias is None or up_bias is None else torch.cat([gate_bias, up_bias])
        return Matrix((self._stack(2, [gate, up]),), self._bias(bias), gated=True)

    def expert_matrix(
        self, count: int, weights: Iterable[Weight], ups: Iterable[Weight] | None, biases: Tensor | None = None
    ) -> Matrix:
        if ups is not None:
            count, weights = 2 * count, chain.from_iterable(zip(weights, ups, strict=True))
        return Matrix((self._stack(count, weights),), self._bias(biases), gated=ups is not None)

    def adapted(self, matrix: Matrix, low_ranks: Sequence[LowRank]) -> Matrix:
        return matrix._replace(low_ranks=tuple(low_ranks))

    def _stack(self, count: int, weights: Iterable[Weight]) -> StoredWeight:
        return store_weights(self.weights, self._dtype, count, weights)

    def _bias(self, bias: Tensor | None) -> Tensor | None:
        return None if bias is None else self.store(bias.to(self._dtype))

    def store(self, values: Tensor) -> Tensor:
        return self.weights.append(tuple(values.shape), values.dtype).copy_(values)

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        (region,) = self._adapters
        return region.append(shape, dtype).zero_()

    def release_weights(self) -> None:
        self.weights.resize(0)
        self.weights.blocks.taken.clear()

    def weight_blocks(self, which: range | None = None) -> list[Tensor]:
        return self.weights.blocks.select(which)

    @property
    def weight_block_count(self) -> int:
        return len(self.weights.blocks.taken)

    def writing_over(self, blocks: range) -> AbstractContextManager[None]:
        return self.weights.blocks.reusing(blocks)

    def constant_bytes(self) -> int:
        scratch = self._config.page_size * self.kv_bytes_per_token
        scratch += 4 * self.states.shape.slot_floats if self.states else 0
        leading = sum(table[:before].nbytes for _, table, before in self._page_rows)
        stored = sum(region.resident_bytes for region in (self.weights, *self._adapters))
        return stored + scratch + leading + sum(pool.slack_bytes for pool in self._pool_regions())

    def resident_bytes(self) -> int | None:
        return sum(region.resident_bytes for region in (self.weights, *self._adapters, *self._pool_regions()))

    def _pool_regions(self) -> list[Region]:
        states = [self.states.region] if self.states else []
        return [*self.kv.regions, *states, *(region for region, _, _ in self._page_rows)]

    def available_bytes(self) -> int:
        """Torch's cache is emptied for a sleep. What steps will take again is not there for weights and pools."""
        return max(self._device.free_bytes() - max(self._peak_bytes - torch.cuda.memory_reserved(), 0), 0)

    def measure_step(self, forward: Callable[[], Tensor], head: Matrix | None, logit_rows: int) -> int | None:
        """Graphs are captured here. Torch keeps what it has allocated, so the free memory afterwards shows the peak."""
        if not self.dedicated_memory:
            return None
        torch.cuda.empty_cache()
        before = self._device.free_bytes()
        self.compile(forward)
        self.rehearse(forward, head, logit_rows)
        self._peak_bytes = torch.cuda.memory_reserved()
        return max(before - self._device.free_bytes(), 0) + _HEADROOM_BYTES

    def rehearse(self, forward: Callable[[], Tensor], head: Matrix | None, logit_rows: int) -> None:
        """Runs the largest step on scratch memory, with every kernel that a step can need."""
        tokens = step_tokens(self._config, self._spec)
        decodes = min(self._config.max_running_requests, tokens) - 1
        hidden, _ = self._try(forward, [1] * decodes + [tokens - decodes])
        if head is not None:
            hidden = hidden[:logit_rows]
            logits = self.logits(hidden, head, np.full(len(hidden), BASE, np.int32))
            untouched, zeros = logits.clone(), np.zeros(len(logits), np.float32)
            self.sample(logits, Draws(zeros, zeros.view(np.int32), zeros + 1, zeros, zeros.view(np.uint32)))
            for top in (0, 1):
                self.logprobs(untouched, zeros.view(np.int32)[:, None], top)

    def most_pages(self, group: int = FULL) -> int:
        reserved = [len(self.kv.layers[row]) - 1 for row in self.kv.rows_of(group)]
        return min([MOST_TOKENS // self._config.page_size, *reserved])

    def allocate_kv(self, pages: int, group: int = FULL) -> None:
        self.kv.resize(pages, group)
        for region, table, before in self._page_rows if group == FULL else ():
            region.resize((before + pages) * table[0].nbytes)

    def add_page_rows(self, width: int, before: int) -> Callable[[], Tensor]:
        region = self._device.region()
        table = region.rows((width,), torch.float32)
        self._page_rows.append((region, table, before))
        region.resize(table[:before].nbytes)
        table[:before].zero_()
        return lambda: table

    def move_pages(self, moves: dict[int, int], group: int = FULL) -> None:
        tables = [table[before:] for _, table, before in self._page_rows if group == FULL]
        move_rows(self.kv_pools(group) + tables, moves)

    def allocate_states(self, slots: int) -> None:
        assert self.states is not None
        self.states.resize(slots)

    def copy_state(self, source: int, target: int) -> None:
        assert self.states is not None
        self.states.copy(source, target)

    def kv_views(self, row: int) -> list[Tensor]:
        return [self.kv.as_bytes(row)]

    def state_pools(self) -> list[Tensor]:
        return [] if self.states is None else self.states.as_bytes()

    # The forward pass.

    def compile(self, forward: Callable[[], Tensor]) -> RunPass:
        if forward not in self._passes:
            _, traits = self._try(forward, [1])
            self._passes[forward] = Pass(partial(self._run, forward), traits, self._stager, self._plan_replay)
        return self._passes[forward]

    def compile_fed(self, forward: Callable[[], Tensor]) -> RunPass:
        return lambda batch: self._run(forward, self._stager.loose(batch))

    def _run(self, forward: Callable[[], Tensor], step: DeviceBatch) -> Tensor:
        self._step, self._adapter_tiles = step, step.tables.token_adapters
        return forward()

    def _try(self, forward: Callable[[], Tensor], counts: list[int]) -> tuple[Tensor, PassTraits]:
        """Makes no exchange, so it needs nothing of other ranks."""
        batch = self._stager.scratch(counts)
        self._traits = traits = PassTraits()
        try:
            return self._run(forward, self._stager.loose(batch)), traits
        finally:
            self._traits = None

    def _plan_replay(self, step: DeviceBatch) -> None:
        if self._flashinfer is not None:
            self._flashinfer.plan_replay(step)

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        tokens = self._step.tables.tokens
        x = rows.embed(table.weight, tokens, self._recent, scale, self._dtype)
        for own in table.low_ranks:
            low_rank.add_to_embeddings(x, tokens, self._recent, scale, own, self._step.tables.token_adapters)
        return x

    def look_up(self, table: Matrix, which: int) -> Tensor:
        if self._traits:
            self._traits.encodes = True
            return self.embed(table)
        assert self._step.indices is not None
        # A copy is aligned, as the kernel was compiled to expect.
        return rows.embed(table.weight, self._step.indices[which].clone(), self._recent, 1.0, self._dtype)

    def fed(self, width: int) -> Tensor:
        x = self._recent.new_empty(len(self._step.host.tokens), width, dtype=self._dtype)
        if self._traits:
            self._traits.fed_width = width
            return x.zero_()
        assert self._step.fed is not None
        return x.copy_(self._step.fed)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rows.rms_norm(x, weight, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return rows.rms_norm(x, weight, eps, bias)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if self._traits:
            self._traits.multiplies = True
        if residual is x:  # The result would overwrite inputs that are still to be read.
            residual = x.clone()
        y = self._product(x, matrix, residual)
        if matrix.low_ranks:
            low_rank.add_to_product(y, x, matrix.low_ranks, self._adapter_tiles)
        return y

    def _product(self, x: Tensor, matrix: Matrix, residual: Tensor | None) -> Tensor:
        if matrix.is_plain:
            x = x.to(matrix.weight.rows.dtype)  # A router's may be wider.
        if self.deterministic or not matrix.is_plain:
            return linear.linear(x, matrix, residual, x.dtype)
        if residual is None:
            return torch.nn.functional.linear(x, matrix.weight.rows, matrix.bias)
        residual.addmm_(x, matrix.weight.rows.T)
        return residual if matrix.bias is None else residual.add_(matrix.bias)

    def activate(self, x: Tensor, matrix: Matrix, activation: Activation = SILU) -> Tensor:
        return rows.activate(self.linear(x, matrix), activation, gated=matrix.gated)

    def add(self, x: Tensor, y: Tensor, scale: Tensor | None = None) -> Tensor:
        return x.add_(y) if scale is None else x.add_(y).mul_(scale)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x.mul_(y)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop].clone(memory_format=torch.contiguous_format)

    def join(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=1)

    def attention(self, qkv: Tensor, layer: Attention, *, outputs_only: bool = False) -> Tensor:
        step, pool = self._step.of_group(self.kv_shapes[layer.layer].group), self.kv.layers[layer.layer]
        queries = kv.rotate_and_store(qkv, pool, step.tables, layer)
        lacks = flashinfer_lacks(queries.shape[2], layer.chunk, sinks=layer.sinks is not None)
        masked = layer.first_position or step.last_seen is not None  # Nor has FlashInfer these masks.
        kernels = self._triton if self._flashinfer is None or lacks or masked else self._flashinfer
        mixed = kernels.attend(queries, pool, step, layer).flatten(1)
        if layer.gated:
            mixed = rows.gate(mixed, qkv[:, -mixed.shape[1] :])
        return self.outputs(mixed) if outputs_only else mixed

    def bidirectional_attention(self, qkv: Tensor, layer: Bidirectional) -> Tensor:
        step = self._step
        if self._traits:
            self._traits.encodes = True
            zeros = qkv.new_zeros(len(qkv), layer.rotary_pairs, dtype=torch.float32)
            step = step._replace(angles=zeros, span_firsts=step.tables.firsts)
        firsts, longest = step.span_firsts if layer.in_spans else step.tables.firsts, np.diff(step.host.firsts).max()
        assert firsts is not None and (step.angles is not None or not layer.rotary_pairs)
        return bidirectional.attend(qkv, firsts, int(longest), step.angles if layer.rotary_pairs else None, layer)

    def latent_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        layer: Latent[Matrix],
        chosen: Tensor | None = None,
        *,
        outputs_only: bool = False,
    ) -> Tensor:
        pools, programs = self.kv.layers[layer.layer :][:2], 0 if self.deterministic else 2 * self._device.processors
        mixed = latent.latent_attention(queries, keys, pools, self._step, layer, chosen, self._tiles[FULL], programs)
        return self.outputs(mixed) if outputs_only else mixed

    def choose_positions(self, queries: Tensor, keys: Tensor, layer: Indexer) -> Tensor:
        pool, longest, programs = self.kv.layers[layer.layer], self._spec.context_length, 4 * self._device.processors
        return indexer.choose_positions(queries, keys, pool, self._step.tables, layer, longest, programs)

    def recurrent(self, x: Tensor, layer: DeltaNet | Mamba2) -> Tensor:
        states = self.states
        assert states is not None
        inputs, matrices = states.inputs[layer.layer], states.matrices[layer.layer]
        return recurrent.recurrent(x, inputs, matrices, self._step.tables, layer, states.shape)

    def experts(
        self, x: Tensor, scores: Tensor, layer: Experts[Matrix], residual: Tensor | None, shared: Tensor | None
    ) -> Tensor:
        return experts.experts(x, scores, layer, residual, shared, self.expert_choices.get(layer.index))

    def exchange(self, x: Tensor, function: Callable[[Tensor], Tensor], *, same_rows: bool = True) -> Tensor:
        if self._traits:
            self._traits.changes_rows |= not same_rows
            return x.float().to(self._dtype)
        # Always a copy: the function may have kept what it gives, and a residual is overwritten.
        return function(x.float()).to(self._dtype, memory_format=torch.contiguous_format, copy=True)

    def outputs(self, x: Tensor) -> Tensor:
        if self._traits:
            self._traits.narrows = True
        self._adapter_tiles = self._step.tables.output_adapters
        return x.index_select(0, self._step.tables.outputs)

    # From hidden states to tokens.

    def logits(self, hidden: Tensor, head: Matrix, adapters: Ints | None = None) -> Tensor:
        hidden, cap = hidden.to(self._dtype), self._spec.logits_cap
        logits = self._uncapped_logits(hidden, head)
        if head.low_ranks and adapters is not None:
            low_rank.add_to_product(
                logits, hidden, head.low_ranks, self.upload(adapter_tiles(adapters, self._adapter_slots))
            )
        return rows.activate(logits, Activation("capped", cap), gated=False) if cap else logits

    def _uncapped_logits(self, hidden: Tensor, head: Matrix) -> Tensor:
        if self.deterministic or not head.is_plain:
            return linear.linear(hidden, head, None, torch.float32)
        if self._dtype == torch.float32 or self.device == "cpu":  # Only on a GPU can torch widen a product's result.
            logits = hidden.float() @ head.weight.rows.float().T
        else:
            logits = torch.mm(hidden, head.weight.rows.T, out_dtype=torch.float32)
        return logits if head.bias is None else logits.add_(head.bias)

    def sample(self, logits: Tensor, draws: Draws) -> Ints:
        first = self._recent_end if self._recent_end + len(logits) <= _RECENT_TOKENS else 0
        settings = self.upload(np.stack([field.view(np.int32) for field in draws], axis=1))
        tokens = sampling.sample(logits, settings, self._recent, first)
        self._recent_end = first + len(logits)
        return self._device.download(tokens)

    def placeholder_tokens(self, sampled: Ints) -> Ints:
        return ~np.arange(self._recent_end - len(sampled), self._recent_end, dtype=np.int32)

    def logprobs(self, logits: Tensor, ids: Ints, top: int) -> Scores:
        given = self.upload(ids)
        real = torch.where(given < 0, self._recent[(~given).clamp_min(0)], given)
        return Scores(*map(self._device.download, sampling.logprobs(logits, real, top)))

    def upload(self, values: NDArray[Any]) -> Tensor:
        return self._device.upload(values)

    def mark(self) -> Mark:
        return self._device.mark()


def _tile_tokens(spec: ModelSpec, group: int) -> int:
    """As many as fit in a tile of each of the group's layers."""
    shapes, dtype = [shape for shape in spec.kv if shape.group == group], TORCH_DTYPES[spec.dtype]

    def tokens(shape: KvShape) -> int:
        layer, heads = spec.attention_layers[shape.layer], spec.heads(shape.layer)
        if isinstance(layer, LatentSpec):
            return max(latent.lanes_of(layer.rank, dtype) // heads, 1)
        return tiling(heads, shape.kv_heads, shape.head_dim, dtype).tokens

    return min(map(tokens, shapes), default=64)


def _kv_dtype(config: Config, spec: ModelSpec) -> str:
    name = {"auto": spec.dtype, "bf16": "bfloat16"}.get(config.kv_cache_dtype, config.kv_cache_dtype)
    if name not in (spec.dtype, "fp8_e4m3"):
        raise ConfigError(
            f"--kv-cache-dtype {config.kv_cache_dtype} cannot go with --dtype {spec.dtype} on the cuda back end. "
            f"Give auto, {spec.dtype} or fp8_e4m3."
        )
    return name
