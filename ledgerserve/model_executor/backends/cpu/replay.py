"""Runs a traced pass: in one call to the library, or in one for each stretch between its exchanges."""

import torch

from ledgerserve.model_executor.backends.cpu import native
from ledgerserve.model_executor.backends.cpu.buffers import Buffers, Results
from ledgerserve.model_executor.backends.cpu.native import Op, OpKind, RowKind
from ledgerserve.model_executor.backends.cpu.trace import Call, Trace, Value
from ledgerserve.model_executor.backends.ops import Batch

SLICE_TOKENS = 768  # A larger batch is run in slices where it can be, which keeps its activations in the cache.
_NO_ROWS = native.Rows()


class Replay:
    def __init__(
        self,
        engine: native.KernelEngine,
        buffers: Buffers,
        trace: Trace,
        result: Value,
        page_size: int,
        *,
        is_fed: bool,
    ) -> None:
        trace.add(Op(OpKind.RESULT), Value(result.width, result.rows), input=result)
        self._engine, self._buffers, self._page_size = engine, buffers, page_size
        self._calls, self._ids = trace.calls, trace.assign_buffers()
        self._exchanges = [call for call in self._calls if call.exchange]
        self._whole_rows = any(call.op.kind == OpKind.BIDIRECTIONAL for call in self._calls)
        self._narrows, self._results = result.rows == RowKind.OUTPUTS, Results(result.width, contiguous=True)
        fed = [call.result.width for call in self._calls if call.op.kind == OpKind.FED]
        self._width, self._keeps_result = result.width, not is_fed or self._narrows
        self._in_place = not self._keeps_result and fed == [result.width]
        self._bind()

    def run(self, batch: Batch) -> torch.Tensor:
        engine, tokens, outputs = self._engine, len(batch.tokens), len(batch.outputs)
        slice_tokens = self._slice_tokens(batch) if tokens > SLICE_TOKENS else SLICE_TOKENS
        if slice_tokens > self._buffers.rows:
            self._buffers.grow(2 * slice_tokens, keep=0)
        if self._bound_rows != self._buffers.rows:
            self._bind()
        fed = None if batch.fed is None else batch.fed.contiguous()
        if self._keeps_result:
            result, result_rows = self._results.first(outputs if self._narrows else tokens)
        else:  # A tower has many passes, and a buffer for each would add up.
            result = fed if self._in_place and fed is not None else torch.empty(tokens, self._width)
            result_rows = native.rows_of(result)
        pointers = native.Batch(
            *map(native.address, batch[:8]),
            _NO_ROWS if fed is None else native.rows_of(fed),
            result_rows,
            len(batch.slots),
            outputs,
            *batch.page_table.shape[1:],
            self._page_size,
            slice_tokens,
            self._whole_rows,
            *map(native.address, (batch.indices, batch.spans, batch.angles, batch.places, batch.last_seen)),
            native.address(batch.adapters),
        )
        native.check(engine.library.ls_forward(engine.handle, self._programs[0], pointers))
        rows = tokens
        for stretch, call in enumerate(self._exchanges, 1):
            rows = self._exchange(call, rows, tokens)
            native.check(engine.library.ls_resume(engine.handle, self._programs[stretch], rows))
        return result

    def _slice_tokens(self, batch: Batch) -> int:
        """An exchange takes all rows at once, and a state that is not kept would not last from slice to slice."""
        sees_ahead = batch.last_seen is not None
        if self._exchanges or sees_ahead or (batch.kept is not None and (batch.kept < batch.counts).any()):
            return len(batch.tokens)
        return max(SLICE_TOKENS, int(batch.counts.max())) if self._whole_rows else SLICE_TOKENS

    def _exchange(self, call: Call, rows: int, tokens: int) -> int:
        """Gives the number of rows that came back."""
        assert call.exchange is not None
        buffer, width = self._ids[call.result], call.result.width
        sent = torch.from_numpy(self._buffers.get(buffer)[:rows, :width])
        received = call.exchange(sent)
        assert call.result.rows == RowKind.EXCHANGED or len(received) == tokens, "an exchange lost the batch's rows"
        if received is not sent:
            if len(received) > self._buffers.rows:
                self._buffers.grow(2 * len(received), keep=tokens)
                self._bind()
            # Unlike torch, numpy copies correctly between views that overlap.
            self._buffers.get(buffer)[: len(received), :width] = received.numpy()
        return len(received)

    def _bind(self) -> None:
        """Points the operations at the buffers, where they are now."""
        stretches: list[list[Op]] = [[]]
        for call in self._calls:
            for field, value in {"result": call.result, **call.reads}.items():
                array = self._buffers.get(self._ids[value])
                setattr(call.op, field, native.Rows(native.address(array), array.shape[1]))
            stretches[-1].append(call.op)
            if call.exchange:
                stretches.append([])
        self._programs = [native.Program((Op * len(ops))(*ops), len(ops)) for ops in stretches]
        self._bound_rows = self._buffers.rows
