"""A rank's packed weights as bytes: for its own wake, or for the same rank of a replica that starts anew."""

from collections.abc import Sequence
from typing import IO, Any

import torch

from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.protocol.errors import ConfigError

_PART_BYTES = 64 << 20


def write_snapshot(backend: Backend[Any, Any], file: IO[bytes]) -> None:
    for part in (part for block in backend.weight_blocks() for part in torch.split(block, _PART_BYTES)):
        file.write(part.cpu().numpy().data)
    file.flush()


def read_snapshot(backend: Backend[Any, Any], sizes: Sequence[int], file: IO[bytes] | None) -> None:
    """`sizes` are those of the blocks. Without a file they are filled with zeros."""
    backend.release_weights()
    for part in (part for size in sizes if size for part in torch.split(backend.take_weights(size), _PART_BYTES)):
        if file is None:
            part.zero_()
        elif len(data := bytearray(file.read(len(part)))) == len(part):
            part.copy_(torch.frombuffer(data, dtype=torch.uint8))
        else:
            raise ConfigError("The copy of the weights is cut short.")
