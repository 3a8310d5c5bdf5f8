"""Loads the library, and mirrors csrc/abi.h field for field."""

import ctypes
import enum
import functools
import importlib.util
import weakref
from ctypes import POINTER, Structure, c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from ledgerserve.model_executor.backends.base import BackendUnavailableError
from ledgerserve.protocol.errors import ConfigError

ISAS = ("avx512", "avx2", "portable")  # Fastest first.
ABI_VERSION = 2
MAX_HEAD_DIM = 256
STRIP = 16  # Tokens whose KV is stored together.
PADDING = 32  # Kernels read and write rows up to the next multiple of this many elements.

_REINSTALL = "Install a C++ compiler (g++ or clang++), then install ledgerserve again."


class Format(enum.IntEnum):
    FLOAT32, FLOAT16, BFLOAT16, INT8, INT16, FLOAT8 = range(6)


class Status(enum.IntEnum):
    DONE, NO_MEMORY, UNKNOWN_FORMAT = range(3)


class OpKind(enum.IntEnum):
    EMBED, FED, NORM, LINEAR, ATTENTION, RECURRENT, EXPERTS, COPY, SELECT, RESULT = range(10)


class RowKind(enum.IntEnum):
    TOKENS, OUTPUTS, EXCHANGED = range(3)


def _fields(kind: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


class Rows(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))


class Source(Structure):
    _fields_ = (*_fields(c_void_p, "weight", "up"), ("format", c_int32))


class Matrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "data", "bias", "up_bias"),
        *_fields(c_int32, "outputs", "inputs", "format", "gated"),
    )


class Norm(Structure):
    _fields_ = (("weight", c_void_p), ("eps", c_float))


class Attention(Structure):
    _fields_ = (
        *_fields(c_void_p, "kv", "inverse_frequencies"),
        *_fields(Norm, "q_norm", "k_norm"),
        *_fields(c_float, "rotary_scale", "scale"),
        *_fields(c_int32, "rotary_pairs", "heads", "kv_heads", "head_dim"),
        *_fields(c_int32, "window", "first_position", "gated", "strips", "kv_format"),
    )


class Recurrence(Structure):
    _fields_ = (
        *_fields(c_void_p, "inputs", "matrices", "conv", "conv_bias", "dt_bias", "rate", "skip"),
        ("norm", Norm),
        *_fields(c_int32, "key_heads", "value_heads", "key_dim", "value_dim", "conv_width"),
    )


class Experts(Structure):
    _fields_ = (*_fields(Matrix, "gate_up", "down"), *_fields(c_int32, "count", "chosen", "normalize"))


class Op(Structure):
    _fields_ = (
        *_fields(c_int32, "kind", "rows", "width"),
        ("scale", c_float),
        *_fields(Rows, "result", "input", "residual", "scores", "shared"),
        ("norm", Norm),
        ("matrix", Matrix),
        ("attention", Attention),
        ("recurrence", Recurrence),
        ("experts", Experts),
    )


class Program(Structure):
    _fields_ = (("ops", POINTER(Op)), ("op_count", c_int32))


class Batch(Structure):
    _fields_ = (
        *_fields(c_void_p, "tokens", "slots", "starts", "counts", "outputs", "page_table", "states", "kept"),
        *_fields(Rows, "fed", "result"),
        *_fields(c_int32, "row_count", "output_count", "pages_per_slot", "page_size", "slice_tokens"),
    )


class Draws(Structure):
    _fields_ = tuple(_fields(c_void_p, "temperature", "top_k", "top_p", "min_p", "keys"))


class Scores(Structure):
    _fields_ = (*_fields(c_void_p, "ids", "of_ids", "top_ids", "top"), *_fields(c_int32, "id_count", "top_count"))


_ENGINE = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ls_supports": (c_bool, c_char_p),
    "ls_create": (_ENGINE, c_char_p, c_int32),
    "ls_destroy": (None, _ENGINE),
    "ls_matrix_bytes": (c_int32, _ENGINE, POINTER(Matrix), POINTER(c_size_t)),
    "ls_pack": (c_int32, _ENGINE, POINTER(Source), POINTER(Matrix)),
    "ls_forward": (c_int32, _ENGINE, POINTER(Program), POINTER(Batch)),
    "ls_resume": (c_int32, _ENGINE, POINTER(Program), c_int32),
    "ls_linear": (c_int32, _ENGINE, POINTER(Op), c_int32),
    "ls_sample": (None, _ENGINE, POINTER(Rows), c_int32, c_int32, POINTER(Draws), c_void_p),
    "ls_logprobs": (c_int32, _ENGINE, POINTER(Rows), c_int32, c_int32, POINTER(Scores)),
}


@functools.cache
def library() -> ctypes.CDLL:
    """Calls into it release the GIL."""
    found = importlib.util.find_spec(f"{__package__}._kernels")
    if found is None or found.origin is None:
        raise BackendUnavailableError(f"The cpu back end's library was not built. {_REINSTALL}")
    try:
        loaded = ctypes.CDLL(found.origin)
        if loaded.ls_abi_version() != ABI_VERSION:
            raise OSError("it was built from other sources")
    except (OSError, AttributeError) as error:
        raise BackendUnavailableError(f"The cpu back end's library cannot be loaded: {error}. {_REINSTALL}") from error
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


class KernelEngine:
    """The kernels of one instruction set, and the threads that run them."""

    def __init__(self, isa: str, threads: int) -> None:
        self.library = library()
        self.handle: int | None = self.library.ls_create(isa.encode(), threads)
        if not self.handle:
            raise ConfigError(f"The system would not start {threads} compute threads. Lower --cpu-threads.")
        # Not at exit, when another thread may still be in a step.
        weakref.finalize(self, self.library.ls_destroy, self.handle).atexit = False


def supported_isas() -> list[str]:
    return [isa for isa in ISAS if library().ls_supports(isa.encode())]


def address(array: NDArray[Any] | None) -> int | None:
    return None if array is None else array.ctypes.data


def rows_of(tensor: Tensor) -> Rows:
    return Rows(tensor.data_ptr(), tensor.stride(0))


def check(status: int) -> None:
    if status == Status.NO_MEMORY:
        raise MemoryError("The kernels could not get their scratch memory.")
    if status == Status.UNKNOWN_FORMAT:
        raise ValueError("A kernel was given weights or KV in a format that it lacks. Add the format in csrc/kernels.")


def padded(count: int) -> int:
    return -(-count // PADDING) * PADDING
