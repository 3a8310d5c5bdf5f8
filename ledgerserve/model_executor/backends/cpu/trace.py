"""Turns the calls of one forward pass into a program, which the library then replays for every batch."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ledgerserve.model_executor.backends.cpu import native
from ledgerserve.model_executor.backends.ops import Floats
from ledgerserve.model_executor.host_memory import lazy_zeros


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for one operation's result."""

    width: int
    outputs_only: bool  # It has only the rows of `Batch.outputs`.


class Normed(NamedTuple):
    """A norm that has yet to be applied. A linear applies it while it reads its input, which saves a pass."""

    value: Value
    norm: native.Norm


Activations = Value | Normed


class _Call(NamedTuple):
    op: native.Op
    result: Value
    input: Value | None
    residual: Value | None


class Program(NamedTuple):
    native: native.Program
    buffers: list[Floats]  # What its pointers lead to.


class Trace:
    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def add(self, op: native.Op, result: Value, x: Value | None = None, residual: Value | None = None) -> Value:
        op.width, op.outputs_only = result.width, result.outputs_only
        self._calls.append(_Call(op, result, x, residual))
        return result

    def settle(self, x: Activations) -> Value:
        if isinstance(x, Value):
            return x
        op = native.Op(native.OpKind.NORM, norm=x.norm)
        return self.add(op, Value(x.value.width, x.value.outputs_only), x.value)

    def finish(self, result: Value, max_tokens: int, page_size: int) -> Program:
        """Gives each value a buffer. One that is no longer needed is used again at once, while it is still cached."""
        assert result is self._calls[-1].result and result.outputs_only, "a pass must end in the rows of its outputs"
        last_reader = {value: call for call in self._calls for value in (call.input, call.residual)}
        buffers: dict[Value, Floats] = {}
        spare: dict[int, list[Floats]] = defaultdict(list)
        for call in self._calls:
            op, value, x, residual = call
            ending = {read for read in (x, residual) if read is not None and last_reader[read] is call}
            if residual is not None and residual in ending and residual is not x:
                ending.remove(residual)
                buffers[value] = buffers[residual]
            else:
                buffers[value] = spare[value.width].pop() if spare[value.width] else new_rows(max_tokens, value.width)
            op.result, op.input, op.residual = (
                native.Rows() if used is None else _rows(buffers[used]) for used in (value, x, residual)
            )
            for read in ending:
                spare[read.width].append(buffers[read])
        ops = (native.Op * len(self._calls))(*(call.op for call in self._calls))
        return Program(native.Program(ops, len(ops), max_tokens, page_size), list(buffers.values()))


def new_rows(count: int, width: int) -> Floats:
    # One more cache line, or rows of a round width would all compete for the same sets of the cache.
    return lazy_zeros((count, native.padded(width) + 16), np.float32)


def _rows(buffer: Floats) -> native.Rows:
    return native.Rows(buffer.ctypes.data, buffer.shape[1])
