"""Records the calls of one forward pass, and decides which of their results may share a buffer."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ledgerserve.model_executor.backends.cpu.native import Norm, Op, OpKind, RowKind


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for one operation's result."""

    width: int
    rows: RowKind


class Normed(NamedTuple):
    """A norm that has yet to be applied. A linear applies it while it reads its input, which saves a pass."""

    value: Value
    norm: Norm


Activations = Value | Normed
Exchange = Callable[[Tensor], Tensor]


class BufferId(NamedTuple):
    width: int
    number: int


class Call(NamedTuple):
    op: Op
    result: Value
    reads: dict[str, Value]  # By the field of `op` that will point to it.
    exchange: Exchange | None = None  # Called on the result, before the next operation.


class Trace:
    def __init__(self) -> None:
        self.calls: list[Call] = []

    def add(self, op: Op, result: Value, **reads: Activations | None) -> Value:
        op.width, op.rows = result.width, result.rows
        self.calls.append(Call(op, result, {field: self.settle(x) for field, x in reads.items() if x is not None}))
        return result

    def add_exchange(self, x: Value, function: Exchange, rows: RowKind) -> Value:
        result = Value(x.width, rows)
        self.calls.append(Call(Op(OpKind.COPY, x.rows, x.width), result, {"input": x}, function))
        return result

    def settle(self, x: Activations) -> Value:
        if isinstance(x, Value):
            return x
        return self.add(Op(OpKind.NORM, norm=x.norm), Value(x.value.width, x.value.rows), input=x.value)

    def assign_buffers(self) -> dict[Value, BufferId]:
        """A buffer that is no longer needed is used again at once, while it is still cached."""
        last_reader = {value: call for call in self.calls for value in call.reads.values()}
        buffers: dict[Value, BufferId] = {}
        spare: dict[int, list[BufferId]] = defaultdict(list)
        made: Counter[int] = Counter()
        for call in self.calls:
            width, reads = call.result.width, list(call.reads.values())
            ending = [read for read in dict.fromkeys(reads) if last_reader[read] is call]
            replaced = call.reads.get("input" if call.op.kind in (OpKind.COPY, OpKind.RESULT) else "residual")
            if replaced in ending and reads.count(replaced) == 1:
                ending.remove(replaced)
                buffers[call.result] = buffers[replaced]
            elif spare[width]:
                buffers[call.result] = spare[width].pop()
            else:
                buffers[call.result] = BufferId(width, made[width])
                made[width] += 1
            for read in ending:
                spare[read.width].append(buffers[read])
        return buffers
