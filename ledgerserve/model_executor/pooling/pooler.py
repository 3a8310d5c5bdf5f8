"""Runs the steps of a model that pools.

Hidden states are pooled on the host, in the order of their positions. So no cut into chunks changes a bit.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ledgerserve.architectures.pooling.spec import Mode
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import Batch, Floats, RunPass, whole_rows
from ledgerserve.model_executor.pooling.positions import with_positions
from ledgerserve.protocol.errors import Failure
from ledgerserve.protocol.sampling import Pool
from ledgerserve.protocol.step import NewSequence, StepResult

NOT_FINITE = "The model's result for this input is not finite. Check its weights, or try --dtype float32."


@dataclass(slots=True)
class _Sequence:
    pool: Pool
    length: int
    so_far: dict[Mode, Floats] = field(default_factory=dict)


class Pooler:
    def __init__(self, spec: ModelSpec, backend: Backend[Any, Any], run: RunPass, run_stages: RunPass | None) -> None:
        assert spec.pooling is not None
        self._pooling, self._with_positions = spec.pooling, with_positions(spec)
        self._backend, self._run, self._run_stages = backend, run, run_stages
        self._sequences: dict[int, _Sequence] = {}  # By slot. A health check's is not among them.

    def add(self, new: NewSequence) -> None:
        if new.pool is not None:
            self._sequences[new.slot] = _Sequence(new.pool, new.prompt_len)

    def free_slot(self, slot: int) -> None:
        self._sequences.pop(slot, None)

    def compute(self, batch: Batch, result: StepResult) -> None:
        """Waits for the device."""
        sequences = [self._sequences.get(slot) for slot in batch.slots.tolist()]
        starts, counts = batch.starts.tolist(), batch.counts.tolist()
        wanted, outputs, offset = list(map(self._wanted, sequences, starts, counts)), [], 0
        for positions, start, count in zip(wanted, starts, counts, strict=True):
            outputs.append(np.arange(positions.start + offset - start, positions.stop + offset - start, dtype=np.int32))
            offset += count
        types = [one.pool.types if one else b"" for one in sequences]
        hidden = _on_host(self._run, self._with_positions(batch._replace(outputs=np.concatenate(outputs)), types))
        ended: dict[int, _Sequence] = {}
        for row, (sequence, positions) in enumerate(zip(sequences, wanted, strict=True)):
            if sequence and positions:
                states, hidden = hidden[: len(positions)], hidden[len(positions) :]
                for mode in set(self._pooling.modes):
                    sequence.so_far[mode] = _advance(mode, sequence.so_far.get(mode), states, positions)
            if sequence and starts[row] + counts[row] == sequence.length:
                ended[row] = sequence
        if ended:
            self._finish(ended, result)

    def _wanted(self, sequence: _Sequence | None, start: int, count: int) -> range:
        if sequence is None:
            return range(0)
        first = sequence.pool.first
        end = first + 1 if self._pooling.modes == ("cls",) else sequence.length
        return range(max(first, start), min(end, start + count))

    def _finish(self, ended: dict[int, _Sequence], result: StepResult) -> None:
        modes = self._pooling.modes
        parts = [one.so_far[mode] / _divisor(mode, one) for one in ended.values() for mode in modes]
        vectors = np.concatenate(parts).reshape(len(ended), -1)
        if self._run_stages is not None:
            rows = whole_rows(np.zeros(len(ended), np.int32), np.ones(len(ended), np.int32))
            vectors = _on_host(self._run_stages, rows._replace(fed=self._backend.upload(vectors)))
        for (row, sequence), whole in zip(ended.items(), vectors, strict=True):
            vector = whole[: sequence.pool.dimensions]
            length = math.sqrt(np.square(vector, dtype=np.float64).sum())
            if not math.isfinite(length):
                result.failures[row] = Failure(NOT_FINITE)
            else:
                result.pooled[row] = (vector / max(length, 1e-12) if self._pooling.normalizes else vector).tobytes()


def _on_host(run: RunPass, batch: Batch) -> Floats:
    return run(batch).float().numpy(force=True)


def _advance(mode: Mode, before: Floats | None, states: Floats, positions: range) -> Floats:
    """Along this axis numpy adds one row after the other, so going on from `before` is as if nothing had been cut."""
    if mode == "cls":
        return states[0].copy() if before is None else before
    if mode == "lasttoken":
        return np.array(states[-1], np.float32)
    if mode == "weightedmean":
        states = states * np.arange(positions.start + 1, positions.stop + 1, dtype=np.float32)[:, None]
    if before is not None:
        states = np.concatenate([before[None], states])
    total: Floats = states.max(0) if mode == "max" else states.sum(0)
    return total


def _divisor(mode: Mode, sequence: _Sequence) -> float:
    first, end = sequence.pool.first, sequence.length
    if mode == "weightedmean":
        return (end - first) * (first + 1 + end) / 2
    return end - first if mode == "mean" else math.sqrt(end - first) if mode == "mean_sqrt_len_tokens" else 1
