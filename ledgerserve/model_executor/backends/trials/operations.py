"""A trial of each operation. It gives a row of results for each token."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ledgerserve.architectures.layers import Activation, QueryScaling, Routing
from ledgerserve.model_executor.backends.base import Draws
from ledgerserve.model_executor.backends.ops import (
    Attention,
    Bidirectional,
    DeltaNet,
    Experts,
    Mamba2,
    Rotary,
)
from ledgerserve.model_executor.backends.trials.trial import SHORT, Steps, Trial
from ledgerserve.model_executor.weights.checkpoint import TORCH_DTYPES
from ledgerserve.model_executor.weights.weight import Encoding, Part

_LONG = (70, 1, 15), (1, 1, 40), (1, 3, 1), (1, 1, 1)
_SCALES = Part("scales", torch.float16, 32)
_ENCODINGS = (
    Encoding(4, (_SCALES, Part("mins", torch.float16, 32))),
    *(Encoding(bits, (_SCALES,), zero=2 ** (bits - 1)) for bits in (5, 6, 8)),
    Encoding(4, (_SCALES,), "e2m1"),
    Encoding(8, (_SCALES,), "e4m3"),
)


def dense(trial: Trial) -> Tensor:
    ops, width, inner = trial.ops, 96, 200
    table, norm = ops.matrix(trial.randn(50, width), None), trial.vector(width)
    gated = ops.gated_matrix(
        trial.weight(inner, width), trial.weight(inner, width), trial.randn(inner), trial.randn(inner)
    )
    down = ops.matrix(trial.weight(width, inner), trial.randn(width))

    def forward() -> Any:
        x = ops.rms_norm(ops.exchange(ops.fed(width), torch.abs), norm, 0.1)
        return ops.linear(ops.activate(x, gated), down, ops.embed(table, 0.5))

    return trial.run(forward, width)


def activations(trial: Trial) -> Tensor:
    """Each kind, gated and not, side by side."""
    ops, width, inner = trial.ops, 48, 20
    halves = trial.weight(inner, width), trial.weight(inner, width)
    gated, plain = ops.gated_matrix(*halves, None, None), ops.router_matrix(halves[0], trial.randn(inner))
    kinds = [Activation(kind, 1.5) for kind in ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu2", "capped")]
    cases = [*product((gated, plain), kinds), (gated, Activation("clamped_silu", 0.8, 1.702))]

    def forward() -> Any:
        x = ops.fed(width)
        return ops.join(*(ops.activate(x, *case) for case in cases))

    return trial.run(forward, width)


def elementwise(trial: Trial) -> Tensor:
    ops, scale = trial.ops, trial.vector(1)

    def forward() -> Any:
        x = ops.fed(100)
        a, b, c, d = (ops.columns(x, start, start + 37) for start in (0, 5, 41, 63))
        return ops.join(ops.add(ops.multiply(ops.add(a, b), c), d, scale), b)

    return trial.run(forward, 100)


def quantized(trial: Trial) -> Tensor:
    """One weight for each kind of kernel. They meet -1, 0 and 1, which rounding to 8 bits leaves as they are."""
    ops, width = trial.ops, 96
    weights = [trial.quantized(encoding, 32, width) for encoding in _ENCODINGS]
    if all(map(ops.keeps, _ENCODINGS)):
        matrix = ops.mixed_matrix(weights, None)
    else:
        matrix = ops.matrix(torch.cat([one.dequantize(TORCH_DTYPES[trial.spec.dtype]) for one in weights]), None)
    return trial.run(lambda: ops.linear(ops.exchange(ops.fed(width), torch.sign), matrix), width, _LONG)


def packed(trial: Trial, encoding: Encoding, steps: Steps = SHORT) -> Tensor:
    """One encoding, as a matrix and as an embedding."""
    ops, width = trial.ops, max(96, *(2 * part.group for part in encoding.parts))
    matrix = ops.matrix(trial.quantized(encoding, max(map(sum, steps)) + 96, width), None)
    return trial.run(lambda: ops.join(ops.linear(ops.fed(width), matrix), ops.embed(matrix)), width, steps)


def packed_experts(trial: Trial, encoding: Encoding, steps: Steps = SHORT) -> Tensor:
    """Each token goes to two of three."""
    ops, width = trial.ops, max(256, *(part.group for part in encoding.parts))
    gates, ups, downs = ([trial.quantized(encoding, width, width) for _ in range(3)] for _ in range(3))
    layer = Experts(3, 2, Routing(), ops.expert_matrix(3, gates, ups), ops.expert_matrix(3, downs, None))
    router = ops.router_matrix(torch.eye(3, width, dtype=TORCH_DTYPES[trial.spec.dtype]))

    def forward() -> Any:
        x = ops.exchange(ops.fed(width), lambda x: x / width)  # The weights are of size 1, and float16 is narrow.
        return ops.experts(x, ops.linear(x, router), layer, None, None)

    return trial.run(forward, width, steps)


def served_attention(trial: Trial, steps: Steps) -> Tensor:
    """As the first layer of the trial's model has it. A product beside it makes it a pass that has graphs."""
    ops, shape, own, heads = trial.ops, trial.spec.kv[0], trial.spec.attention_layers[0], trial.spec.heads(0)
    rotary, sinks = Rotary(ops.vector(0.8 ** torch.arange(shape.head_dim // 2)), 1.0), trial.vector(heads)
    layer = Attention(0, rotary, None, None, 0.0, shape.head_dim**-0.5, own.window, heads=heads, chunk=own.chunk)
    layer = replace(layer, cap=own.cap, sinks=sinks if own.sinks else None)
    width, small = (heads + 2 * shape.kv_heads) * shape.head_dim, ops.matrix(trial.randn(1, 16, scale=0.01), None)

    def forward() -> Any:
        x = ops.fed(width)
        return ops.join(ops.linear(ops.columns(x, 0, 16), small), ops.attention(x, layer))

    return trial.run(forward, width, steps)


def attention(trial: Trial, *, variant: bool = False, first_position: int = 0, steps: Steps = _LONG) -> Tensor:
    """The variant has head norms, a partial rotation, a window and a gate."""
    ops, shape = trial.ops, trial.spec.kv[0]
    heads, scale = trial.spec.heads(shape.layer), shape.head_dim**-0.5
    rotary = Rotary(ops.vector(0.8 ** torch.arange(shape.head_dim // (8 if variant else 2))), 1.1)
    q_norm, k_norm = (trial.vector(shape.head_dim) if variant else None for _ in range(2))
    layer = Attention(0, rotary, q_norm, k_norm, 1e-3, scale, 21 * variant, first_position, variant, heads=heads)
    width = (heads * (1 + variant) + 2 * shape.kv_heads) * shape.head_dim
    return trial.run(lambda: ops.attention(ops.fed(width), layer), width, steps)


def attention_options(trial: Trial, *, chunks: bool) -> Tensor:
    """A layer with a cap, scaled queries and normed values, and one that reads its KV. Sinks come with the chunks."""
    ops, shape = trial.ops, trial.spec.kv[0]
    heads, rotary = trial.spec.heads(shape.layer), Rotary(ops.vector(0.8 ** torch.arange(shape.head_dim // 2)), 1.0)
    first = Attention(0, rotary, None, None, 0.3, shape.head_dim**-0.5, heads=heads, cap=2.0, value_norm=True)
    first = replace(first, query_scaling=QueryScaling(0.4, 11, 1))
    if chunks:
        first = replace(first, chunk=24, sinks=ops.vector(trial.randn(heads) + 2))
    second, queries = replace(first, cap=0.0, stores=False, gated=True), heads * shape.head_dim
    width = 2 * queries + 2 * shape.kv_heads * shape.head_dim

    def forward() -> Any:
        x = ops.fed(width)
        y = ops.attention(ops.columns(x, queries, width), first)
        return ops.join(y, ops.attention(ops.columns(x, 0, 2 * queries), second))

    return trial.run(forward, width, ((70, 1, 3), (3, 1, 1), (1, 1, 1)))


def layer_norm(trial: Trial) -> Tensor:
    ops, width = trial.ops, 100
    tables = [ops.matrix(trial.randn(count, width) + 1, None) for count in (50, 2)]
    weight, bias = trial.vector(width), trial.vector(width)

    def forward() -> Any:
        x = ops.add(ops.add(ops.fed(width), ops.look_up(tables[0], 0)), ops.look_up(tables[1], 1))
        return ops.layer_norm(x, weight, bias, 0.1)

    return trial.run_whole(forward, width, [4, 1], indices=np.array([[7, 8, 49, 0, 7], [0, 0, 1, 1, 0]], np.int32))


def bidirectional(trial: Trial, *, variant: bool = False) -> Tensor:
    """The variant has shared KV heads, a partial rotation and spans."""
    ops, kv_heads, dim, counts = trial.ops, 2 - variant, 72 if variant else 32, [70, 1, 15]
    layer = Bidirectional(
        heads=2, kv_heads=kv_heads, head_dim=dim, scale=dim**-0.5, rotary_pairs=30 * variant, in_spans=variant
    )
    width, spans = (2 + 2 * kv_heads) * dim, np.array([33, 37, 1, 2, 13], np.int32)
    angles = trial.randn(sum(counts), 30, scale=9).float().numpy()
    return trial.run_whole(
        lambda: ops.bidirectional_attention(ops.fed(width), layer), width, counts, spans=spans, angles=angles
    )


def recurrent(trial: Trial, *, delta: bool, steps: Steps = ((5, 1, 37), (1, 1, 3))) -> Tensor:
    ops, shape = trial.ops, trial.spec.state
    assert shape is not None
    heads, conv = shape.value_heads, trial.vector(shape.conv_width, shape.channels)
    shared = 0, conv, trial.vector(shape.channels), trial.vector(heads), ops.vector(-trial.weight(heads).abs()), 1e-5
    layer = (
        DeltaNet(*shared, trial.vector(shape.value_dim))
        if delta
        else Mamba2(*shared, trial.vector(heads), trial.vector(shape.values))
    )
    width = shape.channels + shape.values + heads * (1 + delta)
    return trial.run(lambda: ops.recurrent(ops.fed(width), layer), width, steps)


def experts(trial: Trial, routing: Routing, *, variant: bool = False, steps: Steps = SHORT, width: int = 48) -> Tensor:
    """The variant is ungated, has biases and scales, and holds only some of its experts."""
    ops, inner, count = trial.ops, 32, 9
    own = range(2, 7) if variant else range(count)
    here = len(own)
    ups = None if variant else trial.weight(here, inner, width)
    biases = [trial.randn(here, size) if variant else None for size in (inner, width)]
    gate_up = ops.expert_matrix(here, trial.weight(here, inner, width), ups, biases[0])
    down = ops.expert_matrix(here, trial.weight(here, width, inner), None, biases[1])
    layer = Experts(count, 3, routing, gate_up, down)
    if variant:
        choice_bias, scales = ops.vector(trial.randn(count, scale=0.2)), trial.vector(count)
        layer = replace(layer, activation=Activation("relu2"), choice_bias=choice_bias, scales=scales, own=own)
    other = ops.matrix(trial.weight(width, width), None)
    # Scores are copies of inputs, or rounding could send a token to other experts.
    router = ops.router_matrix(torch.eye(count + 1, width, dtype=TORCH_DTYPES[trial.spec.dtype]))

    def forward() -> Any:
        x = ops.fed(width)
        extras = (ops.linear(x, other) if routing.normalize else None for _ in range(2))
        return ops.experts(x, ops.linear(x, router), layer, *extras)

    return trial.run(forward, width, steps)


def sampling(trial: Trial) -> Tensor:
    """Each row's token, likeliest tokens and logprobs. Ids are spelt in binary, so that a wrong one is never near."""
    ops, vocab = trial.ops, 5000
    settings = [(0, 0, 1, 0), (1, 0, 1, 0), (2, 5, 1, 0), (1, 0, 0.3, 0), (1.5, 0, 1, 0.2), (0.7, 50, 0.8, 0.01)]
    temperature, top_k, top_p, min_p = np.array(settings, np.float32).T.copy()
    keys = np.random.default_rng(0).integers(2**32, size=len(settings), dtype=np.uint32)
    logits = ops.upload(trial.randn(len(settings), vocab).float().numpy())
    ops.mask(logits, {1: np.random.default_rng(1).integers(256, size=vocab // 8, dtype=np.uint8)})
    tokens = ops.sample(logits, Draws(temperature, top_k.astype(np.int32), top_p, min_p, keys))
    scores = ops.logprobs(logits, ops.placeholder_tokens(tokens)[:, None], 3)
    ops.mark().wait()
    ids = np.concatenate([tokens[:, None], scores.top_ids], axis=1)
    digits = (ids[:, :, None] >> np.arange(13) & 1).reshape(len(ids), -1) * 10
    return torch.from_numpy(np.concatenate([digits, scores.of_ids, scores.top], axis=1))


OPERATIONS: dict[str, Callable[[Trial], Tensor]] = {
    "embedding, norm and products": dense,
    "activations": activations,
    "sums, products and columns": elementwise,
    "products of quantized weights": quantized,
    "attention": attention,
    "attention with norms, window and gate": partial(attention, variant=True),
    "attention from position 1": partial(attention, first_position=1),
    "attention with a cap and shared KV": partial(attention_options, chunks=False),
    "attention with sinks, in chunks": partial(attention_options, chunks=True),
    "looked-up embeddings and layer norm": layer_norm,
    "attention in both directions": bidirectional,
    "attention in both directions, in spans and turned": partial(bidirectional, variant=True),
    "Gated DeltaNet": partial(recurrent, delta=True),
    "Mamba2": partial(recurrent, delta=False),
    "experts": partial(experts, routing=Routing(normalize=False)),
    "experts with a shared one": partial(experts, routing=Routing()),
    "experts in groups, with biases": partial(
        experts, routing=Routing(sigmoid=True, scale=2.5, groups=3, chosen_groups=2), variant=True
    ),
    "experts with weighted inputs": partial(experts, routing=Routing(weighs_input=True), variant=True),
    "sampling and logprobs": sampling,
}
