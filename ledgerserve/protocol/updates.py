"""Weights that come from a trainer, tensor by tensor: the workers' jobs, and what they report."""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec

# By torch's name: safetensors' name, and the bytes of an element.
DTYPES = {
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "float32": ("F32", 4),
    "float64": ("F64", 8),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "int16": ("I16", 2),
    "int32": ("I32", 4),
    "int64": ("I64", 8),
}
GroupBackend = Literal["gloo", "nccl"]


class TensorSpec(msgspec.Struct, frozen=True, array_like=True):
    name: str
    dtype: str  # A key of `DTYPES`.
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]


class Rendezvous(msgspec.Struct, frozen=True):
    """A process group in which the trainer is rank 0, and hosts the store."""

    name: str
    host: str
    port: int
    rank_offset: int
    world_size: int
    backend: GroupBackend
    stage: int | None = None  # Only the ranks of this pipeline stage join.


class JoinGroup(msgspec.Struct, tag=True):
    """Begins to join. A group of that name whose trainer has gone is replaced."""

    group: Rendezvous


class LeaveGroup(msgspec.Struct, tag=True):
    group: str


class CheckTensors(msgspec.Struct, tag=True):
    """Refuses tensors that have no place in the model, and a group that cannot bring them."""

    tensors: list[TensorSpec]
    group: str | None


class ReceiveTensors(msgspec.Struct, tag=True):
    """Begins to take the group's broadcasts: one for each tensor or, if they are `flattened`, one for all."""

    group: str
    tensors: list[TensorSpec]
    flattened: bool
    discard: bool  # They were refused, and are taken only so that the trainer does not hang.


class AwaitTrainer(msgspec.Struct, tag=True):
    """Goes on with joining or receiving for about so long. It is asked again while the tally is `busy`."""

    group: str
    wait_s: float


class WriteTensors(msgspec.Struct, tag=True):
    tensors: list[TensorSpec]
    data: list[bytes]


TrainerJob = JoinGroup | LeaveGroup | CheckTensors | ReceiveTensors | AwaitTrainer | WriteTensors


class Tally(msgspec.Struct, frozen=True):
    """How far an update has come. It lasts from its first tensor to `CommitWeights`."""

    begun: bool = False
    whole: bool = False  # Every tensor has come.
    busy: bool = False
    lost: str | None = None  # One of the tensors that are not in memory. No step may run until all those have come.
    # Whether the embedding has come, for each rank that has it. Two stages of a pipeline may.
    embedding: frozenset[bool] = frozenset()


def joined_tallies(tallies: Sequence[Tally]) -> Tally:
    return Tally(
        any(tally.begun for tally in tallies),
        bool(tallies) and all(tally.whole for tally in tallies),
        any(tally.busy for tally in tallies),
        next((tally.lost for tally in tallies if tally.lost), None),
        frozenset(came for tally in tallies for came in tally.embedding),
    )
