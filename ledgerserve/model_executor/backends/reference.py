"""Plain PyTorch: the clearest statement of each operation, against which the other back ends are checked.

Weights stay in their own type, and all arithmetic is float32.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ledgerserve.architectures.layers import SILU, Activation, QueryScaling
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import FAILED, Draws, PlainMatrix, Scores
from ledgerserve.model_executor.backends.host import HostBackend
from ledgerserve.model_executor.backends.host_kv import HostKv, Lines
from ledgerserve.model_executor.backends.low_rank import BASE, LowRank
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
    Rotary,
    RunPass,
)
from ledgerserve.model_executor.host_memory import usable_cpus
from ledgerserve.model_executor.weights.checkpoint import TORCH_DTYPES
from ledgerserve.model_executor.weights.weight import Encoding, Weight, widen
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import FULL

_KV_TYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_WIDENED_AT_ONCE = 2**20  # Elements of a 16-bit matrix: few enough to stay in cache, and never a second copy.
_QUERIES_AT_ONCE = 256  # Bounds the causal mask.
_LATENT_QUERIES_AT_ONCE = 16  # Bounds the scores of all heads.


class _Step(NamedTuple):
    """A batch, with its positions looked up in the page table."""

    batch: Batch
    tokens: Tensor
    positions: Tensor
    outputs: Tensor
    cells: Tensor  # [groups, tokens]: where each token's KV goes.
    rows: list[tuple[int, Tensor]]  # Each row's token count, and the cells of its whole sequence in each group.


class ReferenceBackend(HostBackend[Tensor, PlainMatrix]):
    name, deterministic = "reference", False
    _step: _Step

    def __init__(self, config: Config, spec: ModelSpec) -> None:
        torch.set_num_threads(config.cpu_threads or usable_cpus())
        self._spec, self._page_size = spec, config.page_size
        self._dtype = TORCH_DTYPES[spec.dtype]
        self.adapter_dtype = torch.float32 if spec.dtype == "float32" else torch.float16
        self.detail = f"PyTorch, {torch.get_num_threads()} threads"
        auto = "float32" if spec.dtype == "float32" else "float16"
        self.kv_dtype = {"auto": auto, "bf16": "bfloat16"}.get(config.kv_cache_dtype, config.kv_cache_dtype)
        if self.kv_dtype not in _KV_TYPES:
            raise ConfigError(
                f"--kv-cache-dtype {self.kv_dtype} cannot go with --kernel-backend reference. "
                f"Give one of auto, {', '.join(_KV_TYPES)}."
            )
        size = _KV_TYPES[self.kv_dtype].itemsize
        lines = [Lines(shape.group, shape.parts, shape.kv_heads * shape.head_dim * size) for shape in spec.kv]
        super().__init__(spec, HostKv(lines, config.page_size))

    def matrix_bytes(self, outputs: int, inputs: int, encoding: Encoding | None = None) -> int:
        return outputs * inputs * self._dtype.itemsize

    def matrix(self, weight: Weight, bias: Tensor | None) -> PlainMatrix:
        return PlainMatrix(self.store(widen(weight, self._dtype)), None if bias is None else self.vector(bias))

    def router_matrix(self, weight: Tensor, bias: Tensor | None = None, *, float32: bool = False) -> PlainMatrix:
        if not float32:
            return self.matrix(weight, bias)
        return PlainMatrix(self.vector(weight), None if bias is None else self.vector(bias))

    def gated_matrix(self, gate: Weight, up: Weight, gate_bias: Tensor | None, up_bias: Tensor | None) -> PlainMatrix:
        bias = None if gate_bias is None or up_bias is None else torch.cat([gate_bias, up_bias])
        return self.matrix(torch.cat([widen(half, self._dtype) for half in (gate, up)]), bias)._replace(gated=True)

    def expert_matrix(
        self, count: int, weights: Iterable[Weight], ups: Iterable[Weight] | None, biases: Tensor | None = None
    ) -> PlainMatrix:
        experts = zip(weights) if ups is None else zip(weights, ups, strict=True)
        stacked = torch.stack([torch.cat([widen(half, self._dtype) for half in halves]) for halves in experts])
        return self.matrix(stacked, biases)._replace(gated=ups is not None)

    def adapted(self, matrix: PlainMatrix, low_ranks: Sequence[LowRank]) -> PlainMatrix:
        return matrix._replace(low_ranks=tuple(low_ranks))

    def _kv(self, row: int) -> Tensor:
        """[keys and perhaps values, cells, kv_heads, head_dim]"""
        shape, lines = self.kv_shapes[row], torch.from_numpy(self._host_kv.lines(row))
        return torch.unflatten(lines.view(_KV_TYPES[self.kv_dtype]), 1, (-1, shape.kv_heads, shape.head_dim))

    def kv_views(self, row: int) -> list[Tensor]:
        paged = torch.unflatten(self._kv(row), 1, (-1, self._page_size))
        return list(paged.view(torch.uint8).transpose(2, 3))

    def embed(self, table: PlainMatrix, scale: float = 1.0) -> Tensor:
        tokens = self._step.tokens
        y = table.weight[tokens].float()
        for rows, columns, a, b in _factors(table, self._adapters(len(y), table)):
            y[rows, columns] += a.T[tokens[rows]] @ b.T
        return y * scale

    def look_up(self, table: PlainMatrix, which: int) -> Tensor:
        assert self._step.batch.indices is not None
        return table.weight[torch.from_numpy(self._step.batch.indices[which])].float()

    def fed(self, width: int) -> Tensor:
        fed = self._step.batch.fed
        assert fed is not None and fed.shape == (len(self._step.tokens), width)
        return fed.clone()

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def linear(self, x: Tensor, matrix: PlainMatrix, residual: Tensor | None = None) -> Tensor:
        y = self._product(x, matrix, self._adapters(len(x), matrix))
        return y if residual is None else y + residual

    def _product(self, x: Tensor, matrix: PlainMatrix, adapters: Ints | None) -> Tensor:
        blocks = torch.split(matrix.weight, max(_WIDENED_AT_ONCE // x.shape[1], 1))
        # One buffer for all: with one each, small results land in the freed ones, and the heap grows by every block.
        wide = torch.empty(blocks[0].shape)
        y = torch.cat([x @ (b if b.dtype == wide.dtype else wide[: len(b)].copy_(b)).T for b in blocks], dim=1)
        if matrix.bias is not None:
            y += matrix.bias
        for rows, columns, a, b in _factors(matrix, adapters):
            y[rows, columns] += x[rows] @ a.T @ b.T
        return y

    def _adapters(self, rows: int, matrix: PlainMatrix) -> Ints | None:
        """The slot of each token, or of each output if there are fewer rows."""
        if not matrix.low_ranks or (batch := self._step.batch).adapters is None:
            return None
        of_tokens = batch.adapters.repeat(batch.counts)
        return of_tokens if rows == len(of_tokens) else of_tokens[batch.outputs]

    def activate(self, x: Tensor, matrix: PlainMatrix, activation: Activation = SILU) -> Tensor:
        y = self.linear(x, matrix)
        if not matrix.gated:
            return _activated(y, activation)
        gate, up = y.chunk(2, dim=1)
        if activation.kind == "clamped_silu":
            up = up.clamp(-activation.limit, activation.limit) + 1
        return _activated(gate, activation) * up

    def add(self, x: Tensor, y: Tensor, scale: Tensor | None = None) -> Tensor:
        return x + y if scale is None else (x + y) * scale

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop].clone()

    def join(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=1)

    def attention(self, qkv: Tensor, layer: Attention, *, outputs_only: bool = False) -> Tensor:
        shape, step = self.kv_shapes[layer.layer], self._step
        if not step.rows:
            return qkv.new_empty(0, layer.heads * shape.head_dim)
        parts = [layer.heads, *[shape.kv_heads * layer.stores] * 2, layer.heads * layer.gated]
        q, k, v, gate = torch.split(torch.unflatten(qkv, 1, (-1, shape.head_dim)), parts, dim=1)
        if layer.q_norm is not None:
            q = self.rms_norm(q, layer.q_norm, layer.norm_eps)
        if layer.k_norm is not None:
            k = self.rms_norm(k, layer.k_norm, layer.norm_eps)
        turning = step.positions
        if layer.rotary.axes is not None and step.batch.places is not None:
            turning = torch.from_numpy(step.batch.places)[:, layer.rotary.axes.long()]
        q, k = _rotate(q, turning, layer.rotary), _rotate(k, turning, layer.rotary)
        if layer.value_norm:
            v = self.rms_norm(v, v.new_ones(1), layer.norm_eps)
        q = _scaled(q, step.positions, layer.query_scaling)
        kv = self._kv(layer.layer)
        if layer.stores:
            kv[:, step.cells[shape.group]] = torch.stack([k, v]).to(kv.dtype)
        last_seen = step.positions if step.batch.last_seen is None else torch.from_numpy(step.batch.last_seen)
        rows = zip(*(torch.split(x, [count for count, _ in step.rows]) for x in (q, last_seen)), step.rows, strict=True)
        y = torch.cat([_attend(queries, lasts, kv, cells[shape.group], layer) for queries, lasts, (_, cells) in rows])
        y = (y * gate.sigmoid() if layer.gated else y).flatten(1)
        return self.outputs(y) if outputs_only else y

    def bidirectional_attention(self, qkv: Tensor, layer: Bidirectional) -> Tensor:
        batch, heads = self._step.batch, torch.unflatten(qkv, 1, (-1, layer.head_dim))
        q, k, v = torch.split(heads, [layer.heads, layer.kv_heads, layer.kv_heads], dim=1)
        if layer.rotary_pairs:
            q, k = (_turn(x, torch.from_numpy(batch.angles)) for x in (q, k))
        counts = batch.spans if layer.in_spans else batch.counts
        assert counts is not None
        spans = zip(*(torch.split(x.transpose(0, 1)[None], counts.tolist(), dim=2) for x in (q, k, v)), strict=True)
        attend = partial(functional.scaled_dot_product_attention, scale=layer.scale, enable_gqa=True)
        return torch.cat([attend(*span) for span in spans], dim=2)[0].transpose(0, 1).flatten(1)

    def latent_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        layer: Latent[PlainMatrix],
        chosen: Tensor | None = None,
        *,
        outputs_only: bool = False,
    ) -> Tensor:
        positions, (_, rank, plain) = self._step.positions, layer.absorb.weight.shape
        self._store_keys(layer.layer, self.rms_norm(keys[:, None, :rank], layer.norm, layer.norm_eps))
        self._store_keys(layer.layer + 1, _rotate(keys[:, None, rank:], positions, layer.rotary))
        q, r = torch.unflatten(queries, 1, (layer.heads, -1)).tensor_split([plain], dim=2)
        absorbed = torch.einsum("hcp,thp->thc", layer.absorb.weight.float(), q)
        q = _scaled(torch.cat([absorbed, _rotate(r, positions, layer.rotary)], dim=2), positions, layer.query_scaling)
        mixed = torch.zeros_like(absorbed)
        for tokens, cells, seen in self._causal_blocks(layer.first_position):
            stored = torch.cat([self._kv(layer.layer + row)[0, cells, 0] for row in (0, 1)], dim=1).float()
            if chosen is not None:
                places = (chosen[tokens] - layer.first_position).clamp(0, len(cells))
                seen &= seen.new_zeros(len(seen), len(cells) + 1).scatter(1, places, True)[:, :-1]
            scores = (q[tokens] @ stored.T * layer.scale).masked_fill(~seen[:, None], -torch.inf)
            mixed[tokens] = scores.softmax(2) @ stored[:, :rank]
        y = torch.einsum("hvc,thc->thv", layer.expand.weight.float(), mixed).flatten(1)
        return self.outputs(y) if outputs_only else y

    def choose_positions(self, queries: Tensor, keys: Tensor, layer: Indexer) -> Tensor:
        """Where a token has fewer positions than the budget, later ones fill its row."""
        positions, dim = self._step.positions, len(layer.norm)
        k = functional.layer_norm(keys[:, None, :dim], [dim], layer.norm, layer.norm_bias, layer.norm_eps)
        self._store_keys(layer.layer, _rotate(k, positions, layer.rotary))
        q = _rotate(torch.unflatten(queries, 1, (layer.heads, dim)), positions, layer.rotary)
        chosen = positions[:, None].repeat(1, layer.budget) + 1
        for tokens, cells, seen in self._causal_blocks(layer.first_position):
            products = q[tokens].double() @ self._kv(layer.layer)[0, cells, 0].double().T  # So that equal keys tie.
            scores = (keys[tokens, dim:, None] * products.relu()).sum(1).float().masked_fill(~seen, -torch.inf)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, : layer.budget]
            chosen[tokens, : best.shape[1]] = best + layer.first_position
        return chosen

    def _store_keys(self, row: int, keys: Tensor) -> None:
        kv = self._kv(row)
        kv[0, self._step.cells[FULL]] = keys.to(kv.dtype)

    def _causal_blocks(self, oldest: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some of a row's tokens, the cells of its sequence from position `oldest` on, and which of those each sees."""
        end_of_row = 0
        for count, cells in self._step.rows:
            length, end_of_row = cells.shape[1], end_of_row + count
            for first in range(max(length - count, oldest), length, _LATENT_QUERIES_AT_ONCE):
                end = min(first + _LATENT_QUERIES_AT_ONCE, length)
                seen = torch.arange(first, end)[:, None] >= torch.arange(oldest, end)
                yield slice(end_of_row - length + first, end_of_row - length + end), cells[FULL, oldest:end], seen

    def recurrent(self, x: Tensor, layer: DeltaNet | Mamba2) -> Tensor:
        return self._states.advance(x, layer, self._step.batch)

    def experts(
        self, x: Tensor, scores: Tensor, layer: Experts[PlainMatrix], residual: Tensor | None, shared: Tensor | None
    ) -> Tensor:
        chosen, weights = _route(scores[:, : layer.count], layer)
        if (record := self.expert_choices.get(layer.index)) is not None:
            record[: len(x)] = chosen.sort().values
        y, own = torch.zeros_like(x), layer.own or range(layer.count)
        for expert in sorted(set(chosen.flatten().tolist()) & set(own)):
            tokens, places = torch.where(chosen == expert)
            gate_up, down = (_of_expert(matrix, expert - own.start) for matrix in (layer.gate_up, layer.down))
            weight = weights[tokens, places, None]
            before, after = (weight, 1.0) if layer.routing.weighs_input else (1.0, weight)
            y[tokens] += self.linear(self.activate(x[tokens] * before, gate_up, layer.activation), down) * after
        if shared is not None:
            y += scores[:, layer.count, None].sigmoid() * shared
        return y if residual is None else y + residual

    def exchange(self, x: Tensor, function: Callable[[Tensor], Tensor], *, same_rows: bool = True) -> Tensor:
        return function(x)

    def outputs(self, x: Tensor) -> Tensor:
        return x[self._step.outputs]

    def compile(self, forward: Callable[[], Tensor]) -> RunPass:
        def run(batch: Batch) -> Tensor:
            self._step = self._look_up(batch)
            return forward()

        return run

    def _look_up(self, batch: Batch) -> _Step:
        none = torch.empty(0, dtype=torch.long)
        positions, cells, rows = [none], [none.expand(len(batch.page_table), 0)], []
        for slot, start, count in zip(batch.slots.tolist(), batch.starts.tolist(), batch.counts.tolist(), strict=True):
            sequence = torch.arange(start + count)
            pages = torch.from_numpy(batch.page_table[:, slot])[:, sequence // self._page_size]
            where = pages * self._page_size + sequence % self._page_size
            positions.append(sequence[start:])
            cells.append(where[:, start:])
            rows.append((count, where))
        tokens, outputs = torch.from_numpy(batch.tokens), torch.from_numpy(batch.outputs)
        return _Step(batch, tokens, torch.cat(positions), outputs, torch.cat(cells, dim=1), rows)

    def logits(self, hidden: Tensor, head: PlainMatrix, adapters: Ints | None = None) -> Tensor:
        logits, cap = self._product(hidden, head, adapters), self._spec.logits_cap
        return _activated(logits, Activation("capped", cap)) if cap else logits

    def sample(self, logits: Tensor, draws: Draws) -> Ints:
        settings = zip(*(column.tolist() for column in draws), strict=True)
        return np.array([_draw(row, *setting) for row, setting in zip(logits, settings, strict=True)], np.int32)

    def logprobs(self, logits: Tensor, ids: Ints, top: int) -> Scores:
        logprobs = logits.log_softmax(dim=1)
        top_ids = torch.stack([_likeliest(row, top) for row in logits])
        of_ids = logprobs.gather(1, torch.from_numpy(ids).long())
        return Scores(of_ids.numpy(), top_ids.int().numpy(), logprobs.gather(1, top_ids).numpy())


def _factors(matrix: PlainMatrix, adapters: Ints | None) -> Iterator[tuple[Tensor, slice, Tensor, Tensor]]:
    """For each adapter in the batch and each module: the rows and the outputs that it changes, and its a and b."""
    for slot in set(() if adapters is None else adapters.tolist()) - {BASE}:
        for own in matrix.low_ranks:
            yield torch.from_numpy(adapters == slot), slice(own.first, own.first + own.outputs), *own.factors(slot)


def gumbel_noise(key: int, vocab_size: int) -> Tensor:
    h = np.uint32(key) + np.arange(vocab_size, dtype=np.uint32) * np.uint32(0x9E3779B9)
    h = (h ^ h >> 16) * np.uint32(0x7FEB352D)
    h = (h ^ h >> 15) * np.uint32(0x846CA68B)
    h = h ^ h >> 16
    v = (torch.from_numpy((h >> 1).astype(np.float32)) * 2**-31).clamp(2**-32, 1 - 2**-24)
    return -torch.log(-torch.log1p(-v))


def _activated(x: Tensor, activation: Activation) -> Tensor:
    match activation.kind:
        case "silu":
            return functional.silu(x)
        case "gelu":
            return functional.gelu(x)
        case "quick_gelu":
            return x * torch.sigmoid(1.702 * x)
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        case "relu2":
            return x.relu().square()
        case "capped":
            return activation.limit * torch.tanh(x / activation.limit)
        case "clamped_silu":
            x = x.clamp(max=activation.limit)
            return x * torch.sigmoid(activation.slope * x)


def _route(scores: Tensor, layer: Experts[PlainMatrix]) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights."""

    def largest(values: Tensor, count: int) -> Tensor:
        return values.argsort(dim=1, descending=True, stable=True)[:, :count]

    routing = layer.routing
    weights = scores.sigmoid() if routing.sigmoid else scores.softmax(1)
    ranked = weights if layer.choice_bias is None else weights + layer.choice_bias
    if routing.groups > 1:
        sums = torch.unflatten(ranked, 1, (routing.groups, -1)).topk(2).values.sum(2)
        allowed = torch.zeros_like(sums, dtype=torch.bool).scatter(1, largest(sums, routing.chosen_groups), True)
        ranked = ranked.masked_fill(~allowed.repeat_interleave(layer.count // routing.groups, 1), -torch.inf)
    elif layer.choice_bias is None:
        ranked = scores  # The same order, without the ties that rounding adds.
    chosen = largest(ranked, layer.chosen)
    if routing.normalize and not routing.sigmoid:
        weights = scores.gather(1, chosen).softmax(1)
    else:
        weights = weights.gather(1, chosen)
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if routing.normalize else weights
    return chosen, weights * routing.scale * (1.0 if layer.scales is None else layer.scales[chosen])


def _of_expert(matrix: PlainMatrix, place: int) -> PlainMatrix:
    return PlainMatrix(matrix.weight[place], None if matrix.bias is None else matrix.bias[place], matrix.gated)


def _rotate(x: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    """`positions` has one for each token, or a row with one for each pair."""
    return _turn(
        x, (positions if positions.ndim > 1 else positions[:, None]).float() * rotary.inverse_frequencies, rotary.scale
    )


def _turn(x: Tensor, angles: Tensor, scale: float = 1.0) -> Tensor:
    cos, sin, pairs = angles[:, None].cos() * scale, angles[:, None].sin() * scale, angles.shape[1]
    a, b, rest = x.tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def _scaled(queries: Tensor, positions: Tensor, scaling: QueryScaling | None) -> Tensor:
    if scaling is None:
        return queries
    periods = (positions + scaling.offset) // scaling.period
    return queries * (1 + scaling.strength * periods.log1p())[:, None, None]


def _attend(queries: Tensor, last_seen: Tensor, kv: Tensor, cells: Tensor, layer: Attention) -> Tensor:
    """`cells` hold a whole sequence, and the queries, [positions, heads, head_dim], are those of its last positions."""
    window = layer.window or len(cells)
    start = len(cells) - len(queries)
    mixed = torch.zeros_like(queries)
    for first in range(max(start, layer.first_position), len(cells), _QUERIES_AT_ONCE):
        oldest = max(first - window + 1, first - first % (layer.chunk or len(cells)), layer.first_position)
        end = min(first + _QUERIES_AT_ONCE, len(cells))
        positions, block = torch.arange(first, end)[:, None], slice(first - start, end - start)
        keys = torch.arange(oldest, int(last_seen[block][-1]) + 1)
        age = positions - keys
        seen = (keys <= last_seen[block, None]) & (age < window) & (age <= positions % (layer.chunk or end))
        q, k, v = (x.transpose(0, 1)[None] for x in (queries[block], *kv[:, cells[keys]].float()))
        mixed[block] = _mix(q, k, v, seen, layer)[0].transpose(0, 1)
    return mixed


def _mix(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, layer: Attention) -> Tensor:
    """Each is [1, heads, positions, head_dim]."""
    if not layer.cap and layer.sinks is None:
        return functional.scaled_dot_product_attention(q, k, v, seen, scale=layer.scale, enable_gqa=True)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * layer.scale
    scores = (layer.cap * torch.tanh(scores / layer.cap) if layer.cap else scores).masked_fill(~seen, -torch.inf)
    total = scores.logsumexp(3, keepdim=True)
    total = total if layer.sinks is None else total.logaddexp(layer.sinks[:, None, None])
    return (scores - total).exp() @ v


def _draw(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, key: int) -> int:
    largest = logits.max()
    if not largest.isfinite():
        return FAILED
    if temperature == 0:
        return int(logits.argmax())
    z = (logits - largest) / temperature
    p = z.softmax(0)
    scores = (z + gumbel_noise(key, len(z))).masked_fill(z.exp() < min_p, -torch.inf)
    while True:
        token = int(scores.argmax())
        likelier = logits > logits[token]
        if (top_k == 0 or likelier.sum() < top_k) and (top_p == 1 or (p * likelier).sum() < top_p):
            return token
        scores.masked_fill_(~likelier, -torch.inf)


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """torch.topk orders ties as it pleases, so it only finds the threshold."""
    if count == 0:
        return torch.empty(0, dtype=torch.long)
    ids = (~(logits < logits.topk(count).values[-1])).nonzero()[:, 0]
    return ids[logits[ids].argsort(descending=True, stable=True)[:count]]
