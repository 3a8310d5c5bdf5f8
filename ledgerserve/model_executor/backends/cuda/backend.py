"""`base.Backend` on a GPU. Activations are contiguous tensors of the weights' type, and nothing here waits."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ledgerserve.architectures.layers import SILU, Activation
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.fast_paths import FastPath
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import MOST_TOKENS, Backend, Bits, Draws, Mark, Scores, move_rows
from ledgerserve.model_executor.backends.cuda.device import Device
from ledgerserve.model_executor.backends.cuda.fast_paths import FastPaths, TrialError, nearly_equal
from ledgerserve.model_executor.backends.cuda.head import Head
from ledgerserve.model_executor.backends.cuda.kernels import (
    attention,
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
from ledgerserve.model_executor.backends.cuda.packing import Matrix, StoredWeight, can_pack, packed_bytes, store_weights
from ledgerserve.model_executor.backends.cuda.passes import Passes
from ledgerserve.model_executor.backends.cuda.path_choice import flashinfer_lacks, flashinfer_layers
from ledgerserve.model_executor.backends.cuda.pools import KvPool, StatePool
from ledgerserve.model_executor.backends.cuda.regions import Region
from ledgerserve.model_executor.backends.cuda.staging import Stager
from ledgerserve.model_executor.backends.cuda.tables import adapter_tiles
from ledgerserve.model_executor.backends.low_rank import BASE, LowRank
from ledgerserve.model_executor.backends.ops import (
    Attention,
    Bidirectional,
    DeltaNet,
    Experts,
    Extent,
    Indexer,
    Ints,
    Latent,
    Mamba2,
    RunPass,
)
from ledgerserve.model_executor.layers.collectives import Collectives, sum_in_order
from ledgerserve.model_executor.memory_plan import step_tokens
from ledgerserve.model_executor.weights.checkpoint import TORCH_DTYPES
from ledgerserve.model_executor.weights.weight import Encoding, Weight
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import FULL

if TYPE_CHECKING:
    from ledgerserve.model_executor.backends.cuda.flashinfer_attention import FlashInferAttention

_HEADROOM_BYTES = 256 * 2**20  # For kernels that load late, and for batches that fragment memory in other ways.


class CudaBackend(Backend[Tensor, Matrix]):
    name, asynchronous = "cuda", True

    def __init__(
        self,
        config: Config,
        spec: ModelSpec,
        device: Device,
        paths: FastPaths,
        is_sound: Callable[[Encoding], bool] = lambda encoding: True,
    ) -> None:
        """`is_sound` says whether packed weights of an encoding pass their trial."""
        self._config, self._spec, self.kv_shapes, self._device = config, spec, spec.kv, device
        self._paths, self._is_sound, self._recent = paths, is_sound, device.recent
        self._dtype, self.kv_dtype = TORCH_DTYPES[spec.dtype], _kv_dtype(config, spec)
        kv_dtype = torch.uint8 if self.kv_dtype == "fp8_e4m3" else self._dtype
        self.device, self.dedicated_memory = device.torch.type, device.torch.type == "cuda"
        self.deterministic, self.processor = config.enable_deterministic_inference, device.name
        self.weights = device.region()
        self.adapter_dtype, self._adapter_slots = self._dtype, config.adapter_slots
        self._adapters = [device.region()] if config.enable_lora or spec.shard.grid else []
        self.kv = KvPool(device, spec.kv, config.page_size, kv_dtype)
        self.states = None if spec.state is None else StatePool(device, spec.state)
        self.kv_row_bytes = self.kv.row_bytes
        self._peak_bytes = 0  # What torch held after the largest step.
        self._page_rows: list[tuple[Region, Tensor, int]] = []
        self._stager = stager = Stager(config, spec, device, paths)
        self._flashinfer = flashinfer = self._open_flashinfer(kv_dtype) if "flashinfer" in paths else None
        self.passes = Passes(stager, paths, flashinfer.plan_replay if flashinfer else lambda step: None)
        self._head = Head(paths, deterministic=self.deterministic)
        self.attention_backend = "flashinfer" if flashinfer else "triton"

    @property
    def detail(self) -> str:  # type: ignore[override]
        shapes, paths = self._stager.shapes, self._paths
        graphs = len(shapes.decode) * ("decode_graphs" in paths) + len(shapes.prefill) * ("prefill_graphs" in paths)
        return f"{self._device.name}, {self.attention_backend} attention, {graphs or 'no'} graphs"

    def fast_paths(self) -> tuple[set[FastPath], dict[FastPath, str]]:
        return self._paths.on, self._paths.failed

    def work_with(self, collectives: Collectives) -> None:
        self._head.collectives, self._paths.all_agree = collectives, collectives.all_agree
        if "narrow_collectives" in self._paths:
            self._paths.keep_if("narrow_collectives", partial(self._compare_sums, collectives))

    def _compare_sums(self, collectives: Collectives) -> None:
        x = torch.arange(4096, device=self._device.torch).view(4, -1).add(self._spec.shard.mlp.rank).sin()
        shard = self._spec.shard
        narrow, wide = (
            collectives.all_reduce(*(own.clone() for _ in shard.numbers))
            if shard.mixer.size == shard.mlp.size
            else collectives.reduce_scatter(collectives.gather(own))
            for own in (x.to(self._dtype), x)
        )
        if not nearly_equal(narrow, wide):
            raise TrialError(f"their sums in {self._spec.dtype} are wrong")

    def _open_flashinfer(self, kv_dtype: torch.dtype) -> "FlashInferAttention":
        from ledgerserve.model_executor.backends.cuda.flashinfer_attention import FlashInferAttention

        spec, tokens = self._spec, self._stager.shapes.decode[-1].tokens
        stored = [spec.kv[row] for row in flashinfer_layers(spec)]
        shapes = [(spec.heads(one.layer), one.kv_heads, one.head_dim) for one in stored]
        return FlashInferAttention(self._device, shapes, self._dtype, kv_dtype, tokens, fa3="fa3" in self._paths)

    # Loading and memory.

    def keeps(self, encoding: Encoding) -> bool:
        return can_pack(encoding) and self._is_sound(encoding)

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
        self.weights.blocks.clear()

    def weight_blocks(self, which: range | None = None) -> list[Tensor]:
        return self.weights.blocks.select(which)

    @property
    def weight_block_count(self) -> int:
        return len(self.weights.blocks.handed)

    def writing_over(self, blocks: range) -> AbstractContextManager[None]:
        return self.weights.blocks.reusing(blocks)

    def take_weights(self, size: int) -> Tensor:
        return self.weights.append((size,), torch.uint8)

    def storing_in(self, memory: Tensor) -> AbstractContextManager[None]:
        return self.weights.blocks.carving(memory)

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
            self.compile(forward)  # While its weights are in place.
            return None
        torch.cuda.empty_cache()
        before = self._device.free_bytes()
        self.compile(forward)
        self.rehearse(forward, head, logit_rows)
        self._peak_bytes = torch.cuda.memory_reserved()
        return max(before - self._device.free_bytes(), 0) + _HEADROOM_BYTES

    def rehearse(self, forward: Callable[[], Tensor], head: Matrix | None, logit_rows: int) -> None:
        """Runs the largest step on scratch memory, with every kernel that a step can need, and with its exchanges."""
        tokens = step_tokens(self._config, self._spec)
        decodes = min(self._config.max_running_requests, tokens) - 1
        self.passes.attempt(forward, [min(self._stager.shapes.short_row + 1, tokens)])  # For the middling tiles.
        hidden, _ = self.passes.attempt(forward, [1] * decodes + [tokens - decodes])
        if head is not None:
            self._head.prove(hidden[:1], head)
            hidden = hidden[:logit_rows]
            logits = self.logits(hidden, head, np.full(len(hidden), BASE, np.int32))
            untouched, zeros = logits.clone(), np.zeros(len(logits), np.float32)
            self.mask(logits, {0: np.ones(-(-logits.shape[1] // 8), np.uint8)})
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

    def state_views(self, at: int) -> list[Tensor]:
        assert self.states is not None
        return [self.states.as_bytes().tensor_split(self.states.shape.layers, dim=1)[at]]

    def state_pools(self) -> list[Tensor]:
        return [] if self.states is None else [self.states.as_bytes()]

    # The forward pass.

    def compile(self, forward: Callable[[], Tensor]) -> RunPass:
        return self.passes.compile(forward)

    def compile_fed(self, forward: Callable[[], Tensor]) -> RunPass:
        return partial(self.passes.run, forward)

    def padded_tokens(self, extent: Extent) -> int | None:
        shape = self.passes.shape_for(extent)
        return shape.tokens if shape else None

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        tables, recent = self.passes.step.tables, self._recent.tokens
        x = rows.embed(table.weight, tables.tokens, recent, scale, self._dtype)
        for own in table.low_ranks:
            low_rank.add_to_embeddings(x, tables.tokens, recent, scale, own, tables.token_adapters)
        return x

    def look_up(self, table: Matrix, which: int) -> Tensor:
        if self.passes.traits:
            self.passes.traits.encodes = True
            return self.embed(table)
        assert self.passes.step.indices is not None
        # A copy is aligned, as the kernel was compiled to expect.
        return rows.embed(table.weight, self.passes.step.indices[which].clone(), self._recent.tokens, 1.0, self._dtype)

    def fed(self, width: int) -> Tensor:
        x = self._recent.tokens.new_empty(len(self.passes.step.host.tokens), width, dtype=self._dtype)
        if self.passes.traits:
            self.passes.traits.fed_width = width
            return x.zero_()
        assert self.passes.step.fed is not None
        return x.copy_(self.passes.step.fed)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rows.rms_norm(x, weight, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return rows.rms_norm(x, weight, eps, bias)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if self.passes.traits:
            self.passes.traits.multiplies = True
        if residual is x:  # The result would overwrite inputs that are still to be read.
            residual = x.clone()
        y = self._product(x, matrix, residual)
        if matrix.low_ranks:
            low_rank.add_to_product(y, x, matrix.low_ranks, self.passes.adapter_tiles)
        return y

    def _product(self, x: Tensor, matrix: Matrix, residual: Tensor | None) -> Tensor:
        if matrix.is_plain:
            x = x.to(matrix.weight.rows.dtype)  # A router's may be wider.
        if self.deterministic or not matrix.is_plain:
            return linear.linear(x, matrix, residual, x.dtype, sized_tiles="sized_tiles" in self._paths)
        if residual is None:
            return torch.nn.functional.linear(x, matrix.weight.rows, matrix.bias)
        residual.addmm_(x, matrix.weight.rows.T)
        return residual if matrix.bias is None else residual.add_(matrix.bias)

    def activate(self, x: Tensor, matrix: Matrix, activation: Activation = SILU) -> Tensor:
        return rows.activate(self.linear(x, matrix), activation, gated=matrix.gated)

    def add(self, x: Tensor, y: Tensor, scale: Tensor | None = None) -> Tensor:
        return x.add_(y) if scale is None else x.add_(y).mul_(scale)

    def total(self, parts: Sequence[Tensor]) -> Tensor:
        return sum_in_order(parts)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x.mul_(y)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop].clone(memory_format=torch.contiguous_format)

    def join(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=1)

    def attention(self, qkv: Tensor, layer: Attention, *, outputs_only: bool = False) -> Tensor:
        tables = self.passes.step.of_group(self.kv_shapes[layer.layer].group).tables
        queries = kv.rotate_and_store(qkv, self.kv.layers[layer.layer], tables, layer)
        mixed = torch.empty_like(queries)
        self.passes.by_rows(partial(self._attend, layer), mixed, queries)
        mixed = mixed.flatten(1)
        if layer.gated:
            mixed = rows.gate(mixed, qkv[:, -mixed.shape[1] :])
        return self.outputs(mixed) if outputs_only else mixed

    def _attend(self, layer: Attention, out: Tensor, queries: Tensor) -> None:
        step = self.passes.step.of_group(self.kv_shapes[layer.layer].group)
        lacks = flashinfer_lacks(queries.shape[2], layer.chunk, sinks=layer.sinks is not None)
        masked = layer.first_position or step.last_seen is not None  # Nor has FlashInfer these masks.
        attend = attention.attend if self._flashinfer is None or lacks or masked else self._flashinfer.attend
        attend(out, queries, self.kv.layers[layer.layer], step, layer)

    def bidirectional_attention(self, qkv: Tensor, layer: Bidirectional) -> Tensor:
        step = self.passes.step
        if self.passes.traits:
            self.passes.traits.encodes = True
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
        pools, passes = self.kv.layers[layer.layer :][:2], self.passes
        absorbed, turned = latent.absorb_and_store(queries, keys, pools, passes.step.tables, layer)

        def attend(out: Tensor, absorbed: Tensor, turned: Tensor, chosen: Tensor | None = None) -> None:
            latent.attend(out, absorbed, turned, chosen, pools, passes.step, layer)

        mixed = torch.empty_like(absorbed)
        passes.by_rows(attend, mixed, absorbed, turned, *([] if chosen is None else [chosen]))
        mixed = linear.head_products(mixed, layer.expand).flatten(1)
        return self.outputs(mixed) if outputs_only else mixed

    def choose_positions(self, queries: Tensor, keys: Tensor, layer: Indexer) -> Tensor:
        pool, longest, programs = self.kv.layers[layer.layer], self._spec.context_length, 4 * self._device.processors

        def choose(out: Tensor, queries: Tensor, keys: Tensor) -> None:
            indexer.choose_positions(out, queries, keys, pool, self.passes.step.tables, layer, longest, programs)

        chosen = queries.new_empty(len(queries), layer.budget, dtype=torch.int32)
        self.passes.by_rows(choose, chosen, queries, keys)
        return chosen

    def recurrent(self, x: Tensor, layer: DeltaNet | Mamba2) -> Tensor:
        assert self.states is not None
        inputs, matrices, shape = self.states.inputs[layer.layer], self.states.matrices[layer.layer], self.states.shape

        def scan(out: Tensor, x: Tensor) -> None:
            recurrent.recurrent(out, x, inputs, matrices, self.passes.step, layer, shape)

        mixed = x.new_empty(len(x), shape.values)
        self.passes.by_rows(scan, mixed, x)
        return mixed

    def experts(
        self, x: Tensor, scores: Tensor, layer: Experts[Matrix], residual: Tensor | None, shared: Tensor | None
    ) -> Tensor:
        record = self.expert_choices.get(layer.index)
        return experts.experts(x, scores, layer, residual, shared, record, sized_tiles="sized_tiles" in self._paths)

    def exchange(self, x: Tensor, function: Callable[[Tensor], Tensor], *, same_rows: bool = True) -> Tensor:
        # Always a copy: the function may have kept what it gives, and a residual is overwritten.
        return function(x.float()).to(self._dtype, memory_format=torch.contiguous_format, copy=True)

    def collective(self, x: Tensor, function: Callable[[Tensor], Tensor], *, same_rows: bool = True) -> Tensor:
        return function(x if "narrow_collectives" in self._paths else x.float()).to(self._dtype)

    def outputs(self, x: Tensor) -> Tensor:
        if self.passes.traits:
            self.passes.traits.narrows = True
        self.passes.adapter_tiles = self.passes.step.tables.output_adapters
        return x.index_select(0, self.passes.step.tables.outputs)

    # From hidden states to tokens.

    def logits(self, hidden: Tensor, head: Matrix, adapters: Ints | None = None) -> Tensor:
        hidden, cap = hidden.to(self._dtype), self._spec.logits_cap
        logits = self._head.logits(hidden, head, alone=self.is_alone)
        if head.low_ranks and adapters is not None:
            low_rank.add_to_product(
                logits, hidden, head.low_ranks, self.upload(adapter_tiles(adapters, self._adapter_slots))
            )
        return rows.activate(logits, Activation("capped", cap), gated=False) if cap else logits

    def mask(self, logits: Tensor, masks: dict[int, Bits]) -> None:
        sampling.mask(logits, self.upload(np.array(list(masks), np.int32)), self.upload(np.stack([*masks.values()])))

    def sample(self, logits: Tensor, draws: Draws) -> Ints:
        settings = self.upload(np.stack([field.view(np.int32) for field in draws], axis=1))
        tokens = sampling.sample(logits, settings, self._recent.tokens, self._recent.take(len(logits)))
        return self._device.download(tokens)

    def placeholder_tokens(self, sampled: Ints) -> Ints:
        return ~np.arange(self._recent.end - len(sampled), self._recent.end, dtype=np.int32)

    def logprobs(self, logits: Tensor, ids: Ints, top: int) -> Scores:
        given = self.upload(ids)
        real = torch.where(given < 0, self._recent.tokens[(~given).clamp_min(0)], given)
        return Scores(*map(self._device.download, sampling.logprobs(logits, real, top)))

    def upload(self, values: NDArray[Any]) -> Tensor:
        return self._device.upload(values)

    def mark(self) -> Mark:
        return self._device.mark()


def _kv_dtype(config: Config, spec: ModelSpec) -> str:
    name = {"auto": spec.dtype, "bf16": "bfloat16"}.get(config.kv_cache_dtype, config.kv_cache_dtype)
    if name not in (spec.dtype, "fp8_e4m3"):
        raise ConfigError(
            f"--kv-cache-dtype {config.kv_cache_dtype} cannot go with --dtype {spec.dtype} on the cuda back end. "
            f"Give auto, {spec.dtype} or fp8_e4m3."
        )
    return name
