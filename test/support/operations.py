"""Runs single operations on a back end, with no model around them."""

import functools
import random
import tempfile

import numpy as np
import torch
from msgspec.structs import replace
from support.checkpoints import tiny_checkpoint

from ledgerserve.architectures.layers import LatentSpec, RecurrentSpec
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.cpu import CpuBackend
from ledgerserve.model_executor.backends.cpu.native import supported_isas
from ledgerserve.model_executor.backends.ops import Batch
from ledgerserve.model_executor.backends.reference import ReferenceBackend

ISAS = supported_isas()
# Each format of weights, its settings, and the error that it may make, as a share of the result's typical size.
FORMATS = {
    "float32": ({"dtype": "float32"}, 2e-5),
    "int16": ({"dtype": "bfloat16"}, 1e-3),
    "int8": ({"dtype": "bfloat16", "quantization": "int8"}, 0.08),
}


@functools.cache
def _spec():
    with tempfile.TemporaryDirectory() as folder:
        return read_model_spec(tiny_checkpoint(folder, num_hidden_layers=1), Config())


def _shaped(shape, **fields):
    """`shape` holds fields of its one attention layer, or is the mixer of each of two others."""
    (layer,) = _spec().layers
    if isinstance(shape, RecurrentSpec | LatentSpec):
        layers = (replace(layer, mixer=shape),) * 2
    else:
        layers = (replace(layer, mixer=replace(layer.mixer, **shape or {})),)
    return replace(_spec(), layers=layers, **fields)


def cpu(isa="auto", threads=1, dtype="float32", shape=None, **settings):
    return CpuBackend(Config(cpu_isa=isa, cpu_threads=threads, **settings), _shaped(shape, dtype=dtype))


def reference(shape=None, **settings):
    return ReferenceBackend(Config(cpu_threads=1, **settings), _shaped(shape))


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash((seed, *shape)) % 2**32))


def ints(values):
    return np.array(values, np.int32)


def batch_of(fed, outputs=()):
    """For operations that know nothing of sequences."""
    count = len(fed)
    rows = [ints([value] if count else []) for value in (0, 0, count)]
    return Batch(ints([0] * count), *rows, ints(outputs), np.zeros((1, 1, count + 1), np.int32), fed=fed)


def run_sequences(run, sequences, page_table, chunks, starts=None):
    """Feeds all sequences side by side, in chunks of sizes drawn from `chunks`. Sequence i has slot and state i."""
    rng, cursors, results = random.Random(0), list(starts or [0] * len(sequences)), [[] for _ in sequences]
    while slots := [slot for slot, sequence in enumerate(sequences) if cursors[slot] < len(sequence)]:
        rng.shuffle(slots)
        parts = [sequences[slot][cursors[slot] :][: rng.choice(chunks)] for slot in slots]
        counts, fed = [len(part) for part in parts], torch.cat(parts)
        rows = ints(slots), ints([cursors[slot] for slot in slots]), ints(counts)
        batch = Batch(ints([0] * len(fed)), *rows, ints([]), page_table, ints(slots), ints(counts), fed)
        for slot, result in zip(slots, run(batch).clone().split(counts), strict=True):
            results[slot].append(result)
            cursors[slot] += len(result)
    return [torch.cat(parts) for parts in results]


def assert_near(ours, expected, share):
    torch.testing.assert_close(ours, expected, rtol=share, atol=share * float(expected.square().mean().sqrt()))


def assert_same_bits(ours, expected):
    assert expected.isfinite().all()
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
