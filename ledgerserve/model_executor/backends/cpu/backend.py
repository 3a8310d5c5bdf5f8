"""`base.Backend` on the library. Python holds all memory but scratch; the library is handed pointers."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ledgerserve.model_executor.backends.base import Backend, BackendUnavailableError, Draws, Scores
from ledgerserve.model_executor.backends.cpu import native
from ledgerserve.model_executor.backends.cpu.arena import Arena
from ledgerserve.model_executor.backends.cpu.cores import usable_cpus
from ledgerserve.model_executor.backends.cpu.native import Format, Matrix, Op, OpKind
from ledgerserve.model_executor.backends.cpu.trace import Activations, Normed, Trace, Value, new_rows
from ledgerserve.model_executor.backends.ops import Attention, Batch, Ints
from ledgerserve.model_executor.host_memory import lazy_zeros
from ledgerserve.protocol.config import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.model_spec import ModelSpec

_FORMATS = {"float32": Format.FLOAT32, "float16": Format.FLOAT16, "bfloat16": Format.BFLOAT16}
_SLICE_TOKENS = 768  # A larger batch is run in slices.


class CpuBackend(Backend[Activations, Matrix]):
    name, device, deterministic = "cpu", "cpu", True
    _kv: NDArray[np.uint8]  # A row for each layer, laid out as csrc/kernels/kv.h says.
    _strips: int
    _trace: Trace

    def __init__(self, config: Config, spec: ModelSpec) -> None:
        self._library = native.library()
        if spec.head_dim > native.MAX_HEAD_DIM:
            raise BackendUnavailableError(
                f"The cpu back end takes heads of up to {native.MAX_HEAD_DIM} elements, and this model's have "
                f"{spec.head_dim}. Use --kernel-backend reference."
            )
        isa, threads = _choose_isa(config.cpu_isa), config.cpu_threads or usable_cpus()
        self._engine = self._library.ls_create(isa.encode(), threads)
        if not self._engine:
            raise ConfigError(f"The system would not start {threads} compute threads. Lower --cpu-threads.")
        # Not at exit, when another thread may still be in a step.
        weakref.finalize(self, self._library.ls_destroy, self._engine).atexit = False
        self._spec, self._page_size = spec, config.page_size
        self._kv_format = Format.FLOAT32 if spec.dtype == "float32" else Format.INT16
        self._format = Format.INT8 if config.quantization else self._kv_format
        self._arena = Arena()
        self._kept: list[object] = []  # What the pointers that we hand out lead to.
        self._logits = _Results(spec.vocab_size)
        self.detail = f"{isa}, {threads} thread{'s' * (threads > 1)}"
        self.kv_dtype = self._kv_format.name.lower()
        head_bytes = spec.head_dim * np.dtype(self.kv_dtype).itemsize + 4  # With its scale.
        self.kv_bytes_per_token = spec.layers * 2 * spec.kv_heads * head_bytes

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        return int(self._library.ls_matrix_bytes(self._engine, Matrix(None, None, None, outputs, inputs, self._format)))

    def vector(self, values: Tensor) -> Tensor:
        return values.float().contiguous()

    def matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        matrix = Matrix(None, self._bias(bias), None, *weight.shape, self._format, False)
        return self._pack(matrix, weight.data_ptr(), None)

    def gated_matrix(self, gate: Tensor, up: Tensor, gate_bias: Tensor | None, up_bias: Tensor | None) -> Matrix:
        matrix = Matrix(None, self._bias(gate_bias), self._bias(up_bias), *gate.shape, self._format, True)
        return self._pack(matrix, gate.data_ptr(), up.data_ptr())

    def _pack(self, matrix: Matrix, weight: int, up: int | None) -> Matrix:
        matrix.data = self._arena.take(self._library.ls_matrix_bytes(self._engine, matrix))
        self._library.ls_pack(self._engine, native.Source(weight, up, _FORMATS[self._spec.dtype]), matrix)
        return matrix

    def _bias(self, bias: Tensor | None) -> int | None:
        if bias is None:
            return None
        return self._keep(torch.cat([bias.float(), torch.zeros(native.PADDING)]))

    def _keep(self, vector: Tensor) -> int:
        self._kept.append(vector)
        return vector.data_ptr()

    def allocate_kv(self, pages: int) -> None:
        self._strips = -(-pages * self._page_size // native.STRIP)
        layer_bytes = self._strips * native.STRIP * self.kv_bytes_per_token // self._spec.layers
        self._kv = lazy_zeros((self._spec.layers, layer_bytes), np.uint8)

    def embed(self, table: Matrix, scale: float = 1.0) -> Activations:
        if scale != 1:
            raise self._lacks("scaled embeddings")
        return self._trace.add(Op(OpKind.EMBED, matrix=table), Value(table.inputs, False))

    def rms_norm(self, x: Activations, weight: Tensor, eps: float) -> Activations:
        return Normed(self._trace.settle(x), self._norm(weight, eps))

    def _norm(self, weight: Tensor | None, eps: float) -> native.Norm:
        return native.Norm(None if weight is None else self._keep(weight), eps)

    def linear(self, x: Activations, matrix: Matrix, residual: Activations | None = None) -> Activations:
        value, norm = x if isinstance(x, Normed) else (x, native.Norm())
        added = None if residual is None else self._trace.settle(residual)
        op = Op(OpKind.LINEAR, norm=norm, matrix=matrix)
        return self._trace.add(op, Value(matrix.outputs, value.outputs_only), value, added)

    def swiglu(self, x: Activations, gated: Matrix) -> Activations:
        return self.linear(x, gated)

    def attention(self, qkv: Activations, layer: Attention, *, outputs_only: bool = False) -> Activations:
        spec = self._spec
        plain = 2 * len(layer.rotary.inverse_frequencies) == spec.head_dim and layer.scale == spec.head_dim**-0.5
        if not plain or layer.window or layer.first_position or layer.gated:
            raise self._lacks("this kind of attention")
        attention = native.Attention(
            kv=self._kv[layer.layer].ctypes.data,
            inverse_frequencies=self._keep(layer.rotary.inverse_frequencies),
            q_norm=self._norm(layer.q_norm, layer.norm_eps),
            k_norm=self._norm(layer.k_norm, layer.norm_eps),
            rotary_scale=layer.rotary.scale,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            strips=self._strips,
            kv_format=self._kv_format,
        )
        result = Value(spec.heads * spec.head_dim, outputs_only)
        return self._trace.add(Op(OpKind.ATTENTION, attention=attention), result, self._trace.settle(qkv))

    def outputs(self, x: Activations) -> Activations:
        value = self._trace.settle(x)
        return self._trace.add(Op(OpKind.SELECT), Value(value.width, True), value)

    def compile(self, forward: Callable[[], Activations]) -> Callable[[Batch], Tensor]:
        self._trace = Trace()
        result = self._trace.settle(forward())
        program = self._trace.finish(result, _SLICE_TOKENS, self._page_size)
        results = _Results(result.width, contiguous=True)

        def run(batch: Batch) -> Tensor:
            hidden, rows = results.first(len(batch.outputs))
            sizes = len(batch.slots), len(batch.outputs), batch.page_table.shape[1]
            pointers = native.Batch(*map(_address, batch[:6]), *sizes)
            _check(self._library.ls_forward(self._engine, program.native, pointers, rows))
            return hidden

        return run

    def logits(self, hidden: Tensor, head: Matrix) -> Tensor:
        logits, rows = self._logits.first(hidden.shape[0])
        op = Op(OpKind.LINEAR, False, head.outputs, _rows(hidden), result=rows, matrix=head)
        _check(self._library.ls_linear(self._engine, op, hidden.shape[0]))
        return logits

    def sample(self, logits: Tensor, draws: Draws) -> Ints:
        rows, vocab = logits.shape
        tokens = np.empty(rows, np.int32)
        pointers = native.Draws(*map(_address, draws))
        self._library.ls_sample(self._engine, _rows(logits), rows, vocab, pointers, _address(tokens))
        return tokens

    def logprobs(self, logits: Tensor, ids: Ints, top: int) -> Scores:
        rows, vocab = logits.shape
        scores = Scores(
            np.empty(ids.shape, np.float32), np.empty((rows, top), np.int32), np.empty((rows, top), np.float32)
        )
        ids = np.ascontiguousarray(ids)
        pointers = native.Scores(_address(ids), *map(_address, scores), ids.shape[1], top)
        _check(self._library.ls_logprobs(self._engine, _rows(logits), rows, vocab, pointers))
        return scores


class _Results:
    """A buffer that grows to the most rows that were asked of it."""

    def __init__(self, width: int, *, contiguous: bool = False) -> None:
        self._width, self._contiguous = width, contiguous
        self._buffer = self._allocate(1)
        self._view = self._buffer, _rows(self._buffer)

    def first(self, count: int) -> tuple[Tensor, native.Rows]:
        if count != self._view[0].shape[0]:
            if count > self._buffer.shape[0]:
                self._buffer = self._allocate(2 * count)
            self._view = self._buffer[:count], _rows(self._buffer)
        return self._view

    def _allocate(self, count: int) -> Tensor:
        rows = lazy_zeros((count, self._width), np.float32) if self._contiguous else new_rows(count, self._width)
        return torch.from_numpy(rows[:, : self._width])


def _choose_isa(asked: str) -> str:
    supported = native.supported_isas()
    if asked not in ("auto", *supported):
        raise ConfigError(f"This processor cannot run --cpu-isa {asked}. Give one of auto, {', '.join(supported)}.")
    return supported[0] if asked == "auto" else asked


def _address(array: NDArray[Any]) -> int:
    return array.ctypes.data


def _rows(tensor: Tensor) -> native.Rows:
    return native.Rows(tensor.data_ptr(), tensor.stride(0))


def _check(had_memory: bool) -> None:
    if not had_memory:
        raise MemoryError("The kernels could not get their scratch memory.")
