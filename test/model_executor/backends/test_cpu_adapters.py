"""What adapters add on the cpu back end, over each kind of matrix."""

from itertools import accumulate

import numpy as np
import pytest
import torch
from support.encodings import ENCODINGS, random_quantized
from support.operations import ISAS, assert_near, assert_same_bits, cpu, ints, randn

from ledgerserve.model_executor.backends.low_rank import BASE, SlotMemory
from ledgerserve.model_executor.backends.ops import whole_rows
from ledgerserve.model_executor.weights.weight import widen

RANKS = 5, 16, 0, 33  # By slot.
SLOTS, COUNTS = [1, BASE, 0, 3, 2, 0, BASE, 3], [14, 2, 1, 5, 1, 1, 1, 3]
# The settings, the inputs, each module's outputs and encoding, and whether the two are a gated matrix.
MATRICES = {
    "float32": ({"dtype": "float32"}, 70, [(37, None), (4, None), (50, None)], False),
    "int16, in slabs": ({}, 2100, [(32, None), (16, None)], False),
    "int8, gated": ({"quantization": "int8"}, 100, [(41, None), (41, None)], True),
    "mixed": ({}, 256, [(24, "q4_k"), (12, "q4_k"), (20, None), (40, "fp8 by row")], False),
    "coded, gated": ({}, 64, [(50, "q4_0"), (50, "q4_0")], True),
    "act-order, gated": ({}, 256, [(40, "w4 act-order"), (40, "w4 act-order")], True),
}


def factors(rank, outputs, inputs):
    return (randn(rank, inputs, seed=outputs) / inputs**0.5).half().float(), randn(outputs, rank).half().float()


def adapted(ops, matrix, inputs, outputs, most_rank=33, order=(0, 1, 2, 3)):
    """Each slot has held an adapter of a higher rank before."""
    low_ranks, memory = [], SlotMemory([(count, inputs) for count in outputs], 4, most_rank, ops.adapter_dtype)
    memory.allocate(ops.reserve)
    for count, end in zip(outputs, accumulate(outputs), strict=True):
        low_ranks.append(memory.take(end - count, (count, inputs)))
        for slot, rank in zip(order, RANKS, strict=True):
            low_ranks[-1].fill(slot, *factors(most_rank, count, inputs), 9.0)
            low_ranks[-1].fill(slot, *factors(rank, count, inputs), 0.25) if rank else low_ranks[-1].clear(slot)
    return ops.adapted(matrix, low_ranks)


def gains(x, slots, outputs):
    pairs = ([factors(RANKS[slot] * (slot != BASE), count, x.shape[1]) for count in outputs] for slot in slots)
    return torch.stack([torch.cat([0.25 * b @ (a @ row) for a, b in own]) for row, own in zip(x, pairs, strict=True)])


def run(ops, forward, x, slots, counts, tokens=None):
    batch = whole_rows(ints([0] * len(x) if tokens is None else tokens), ints(counts))
    return ops.compile(forward)(batch._replace(fed=x, adapters=slots and ints(slots))).clone()


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("kind", MATRICES)
def test_products(isa, kind):
    settings, inputs, modules, gated = MATRICES[kind]
    ops, outputs = cpu(isa, 2, **{"dtype": "bfloat16"} | settings), [count for count, _ in modules]
    weights = [
        random_quantized(ENCODINGS[name], count, inputs, seed)
        if name
        else randn(count, inputs, seed=seed) / inputs**0.5
        for seed, (count, name) in enumerate(modules)
    ]
    plain = ops.gated_matrix(*weights, None, None) if gated else ops.mixed_matrix(weights, None)
    x, of_tokens, norm = randn(sum(COUNTS), inputs), np.repeat(SLOTS, COUNTS), ops.vector(randn(inputs))

    def through(matrix, rows=x, slots=SLOTS, counts=COUNTS):
        product = ops.activate if gated else ops.linear
        return run(ops, lambda: product(ops.rms_norm(ops.fed(inputs), norm, 1e-5), matrix), rows, slots, counts)

    matrix, normed = adapted(ops, plain, inputs, outputs), torch.nn.functional.rms_norm(x, [inputs], norm, 1e-5)
    halves = [
        run(ops, lambda w=w: ops.linear(ops.fed(inputs), ops.matrix(w, None)), normed, None, COUNTS) for w in weights
    ]
    result, expected = through(matrix), torch.cat(halves, dim=1) + gains(normed, of_tokens, outputs)
    if gated:
        expected = torch.nn.functional.silu(expected[:, : outputs[0]]) * expected[:, outputs[0] :]
    assert_near(result, expected, 1e-4 if kind == "float32" else 2e-3)

    unchanged = torch.from_numpy(np.isin(of_tokens, (BASE, 2)))
    assert_same_bits(result[unchanged], through(plain)[unchanged])
    assert_same_bits(through(matrix, slots=None), through(plain))
    elsewhere = adapted(ops, plain, inputs, outputs, most_rank=64, order=(3, 2, 1, 0))
    moved = [slot if slot == BASE else 3 - slot for slot in of_tokens]
    assert_same_bits(
        torch.cat([through(elsewhere, row[None], [s], [1]) for row, s in zip(x, moved, strict=True)]), result
    )


@pytest.mark.parametrize("isa", ISAS)
def test_a_tied_table_has_two_adapters(isa):
    ops, (vocab, width), of_tokens = cpu(isa, 2, "bfloat16"), (45, 64), np.repeat(SLOTS, COUNTS).astype(np.int32)
    weight, x, tokens = random_quantized(ENCODINGS["q8_0"], vocab, width), randn(sum(COUNTS), width), range(17, 45)
    table = ops.matrix(weight, None)
    embedding, head = adapted(ops, table, vocab, [width]), adapted(ops, table, width, [vocab])
    expected = widen(weight, torch.float32)[17:] + gains(torch.eye(vocab)[17:], of_tokens, [width])
    assert_near(run(ops, lambda: ops.embed(embedding, 3.0), x, SLOTS, COUNTS, tokens), 3 * expected, 1e-3)
    expected = ops.logits(x, table) + gains(x, of_tokens, [vocab])
    assert_near(ops.logits(x, head, of_tokens), expected, 1e-3)


def test_slices_of_a_large_batch_keep_their_adapters():
    ops, counts = cpu(threads=2), [130 * count for count in COUNTS[:4]]
    matrix, x = adapted(ops, ops.matrix(randn(20, 32), None), 32, [20]), randn(sum(counts), 32)
    outputs = np.arange(0, len(x), 7, dtype=np.int32)
    batch = whole_rows(ints([0] * len(x)), ints(counts), outputs)._replace(fed=x, adapters=ints(SLOTS[:4]))
    result = ops.compile(lambda: ops.linear(ops.outputs(ops.fed(32)), matrix))(batch).clone()
    assert_same_bits(result, ops.logits(x[outputs], matrix, batch.adapters.repeat(counts)[outputs]))
