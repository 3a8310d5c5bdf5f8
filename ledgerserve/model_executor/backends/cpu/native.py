"""Loads the library, and mirrors csrc/abi.h field for field."""

import ctypes
import enum
import functools
import importlib.util
from ctypes import POINTER, Structure, c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from ledgerserve.model_executor.backends.base import BackendUnavailableError

ISAS = ("avx512", "avx2", "portable")  # Fastest first.
MAX_HEAD_DIM = 256
STRIP = 16  # Tokens whose KV is stored together.
PADDING = 32  # Kernels read and write rows up to the next multiple of this many elements.

_REINSTALL = "Install a C++ compiler (g++ or clang++), then install ledgerserve again."


class Format(enum.IntEnum):
    FLOAT32, FLOAT16, BFLOAT16, INT8, INT16 = range(5)


class OpKind(enum.IntEnum):
    EMBED, NORM, LINEAR, ATTENTION, SELECT = range(5)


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
        ("rotary_scale", c_float),
        *_fields(c_int32, "heads", "kv_heads", "head_dim", "strips", "kv_format"),
    )


class Op(Structure):
    _fields_ = (
        *_fields(c_int32, "kind", "outputs_only", "width"),
        *_fields(Rows, "input", "residual", "result"),
        ("norm", Norm),
        ("matrix", Matrix),
        ("attention", Attention),
    )


class Program(Structure):
    _fields_ = (("ops", POINTER(Op)), *_fields(c_int32, "op_count", "max_tokens", "page_size"))


class Batch(Structure):
    _fields_ = (
        *_fields(c_void_p, "tokens", "slots", "starts", "counts", "outputs", "page_table"),
        *_fields(c_int32, "row_count", "output_count", "pages_per_slot"),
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
    "ls_matrix_bytes": (c_size_t, _ENGINE, POINTER(Matrix)),
    "ls_pack": (None, _ENGINE, POINTER(Source), POINTER(Matrix)),
    "ls_forward": (c_bool, _ENGINE, POINTER(Program), POINTER(Batch), POINTER(Rows)),
    "ls_linear": (c_bool, _ENGINE, POINTER(Op), c_int32),
    "ls_sample": (None, _ENGINE, POINTER(Rows), c_int32, c_int32, POINTER(Draws), c_void_p),
    "ls_logprobs": (c_bool, _ENGINE, POINTER(Rows), c_int32, c_int32, POINTER(Scores)),
}


@functools.cache
def library() -> ctypes.CDLL:
    """Calls into it release the GIL."""
    found = importlib.util.find_spec(f"{__package__}._kernels")
    if found is None or found.origin is None:
        raise BackendUnavailableError(f"The cpu back end's library was not built. {_REINSTALL}")
    try:
        loaded = ctypes.CDLL(found.origin)
    except OSError as error:
        raise BackendUnavailableError(f"The cpu back end's library cannot be loaded: {error}. {_REINSTALL}") from error
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def supported_isas() -> list[str]:
    return [isa for isa in ISAS if library().ls_supports(isa.encode())]


def padded(count: int) -> int:
    return -(-count // PADDING) * PADDING
