"""Loads the library, and declares the types of csrc/abi.h."""

import ctypes
import enum
import functools
import importlib.util
import re
import weakref
from ctypes import POINTER, Structure, c_bool, c_char_p, c_float, c_int8, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from ledgerserve.model_executor.backends.base import BackendUnavailableError
from ledgerserve.protocol.errors import ConfigError

ISAS = ("avx512", "avx2", "portable")  # Fastest first.
MAX_HEAD_DIM = 512
MOST_LOW_RANKS = 4
STRIP = 16  # Tokens whose KV is stored together.
PADDING = 32  # Kernels read and write rows up to the next multiple of this many elements.

_HEADER = re.sub("//.*", "", (Path(__file__).parent / "csrc/abi.h").read_text())
_REINSTALL = "Install a C++ compiler (g++ or clang++), then install ledgerserve again."


class Format(enum.IntEnum):
    FLOAT32, FLOAT16, BFLOAT16, INT8, INT16, FLOAT8, UINT8, UINT4, CODES = range(9)


class Levels(enum.IntEnum):
    INTEGER, SMALL_TABLE, TABLE, FLOAT8 = range(4)


class Status(enum.IntEnum):
    DONE, NO_MEMORY, UNKNOWN_FORMAT = range(3)


class OpKind(enum.IntEnum):
    EMBED, FED, NORM, LINEAR, ATTENTION, RECURRENT, EXPERTS, COPY, SELECT, RESULT = range(10)
    ADD, MULTIPLY, COLUMNS, JOIN, LATENT, CHOOSE, LOOK_UP, LAYER_NORM, BIDIRECTIONAL = range(10, 19)


class ActivationKind(enum.IntEnum):
    NONE, SILU, GELU_TANH, RELU2, CAPPED, CLAMPED_SILU, GELU, QUICK_GELU = range(8)


class RowKind(enum.IntEnum):
    TOKENS, OUTPUTS, EXCHANGED = range(3)


class _Struct(Structure):
    """Has the fields of its namesake in abi.h."""


class Rows(_Struct): ...


class Part(_Struct): ...


class Layout(_Struct): ...


class Strided(_Struct): ...


class Quantized(_Struct): ...


class Source(_Struct): ...


class LowRank(_Struct): ...


class Matrix(_Struct): ...


class Norm(_Struct): ...


class Activation(_Struct): ...


class QueryScaling(_Struct): ...


class Routing(_Struct): ...


class Attention(_Struct): ...


class Latent(_Struct): ...


class Recurrence(_Struct): ...


class Experts(_Struct): ...


class Op(_Struct): ...


class Program(_Struct): ...


class Batch(_Struct): ...


class Draws(_Struct): ...


class Scores(_Struct): ...


def _read_structs() -> None:
    kinds: dict[str, Any] = {"int8_t": c_int8, "int32_t": c_int32, "int64_t": c_int64, "float": c_float}
    kinds |= dict.fromkeys(re.findall(r"enum class (\w+) : int32_t", _HEADER), c_int32)
    kinds |= {struct.__name__: struct for struct in _Struct.__subclasses__()}
    for name, body in re.findall(r"^struct (\w+) {(.*?)^};", _HEADER, re.MULTILINE | re.DOTALL):
        fields = []
        for kind, declared in re.findall(r"^  (?:const )?(\w+)([^;(]+);", body, re.MULTILINE):
            for star, field, count in re.findall(r"(\*?) *(\w+)(?:\[(\d+)])?", declared):
                one = (POINTER(Op) if kind == "Op" else c_void_p) if star else kinds[kind]
                fields.append((field, one * int(count) if count else one))
        kinds[name]._fields_ = fields


_read_structs()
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
        if f"kAbiVersion = {loaded.ls_abi_version()};" not in _HEADER:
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
        self.later_pieces: dict[bytes, Matrix] = {}  # Of mixed matrices. They hold addresses, so they lie apart.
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
