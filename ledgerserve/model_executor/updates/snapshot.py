"""A rank's packed weights as bytes: for its own wake, or for the same rank of a replica that starts anew."""

from collections.abc import Sequence
from typing import IO, Any

import torch

from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.protocol.errors import ConfigError


def write_snapshot(backend: Backend[Any, Any], file: IO[bytes]) -> None:
    for block in backend.weight_blocks():
        file.write(block.cpu().numpy().data)
    file.flush()


def read_snapshot(backend: Backend[Any, Any], sizes: Sequence[int], file: IO[bytes] | None) -> None:
    """`sizes` are those of the blocks. Without a file they are filled with zeros."""
    backend.release_weights()
    for size in sizes:
        block = torch.zeros((), dtype=torch.uint8).expand(size)
        if file and size:
            if len(data := bytearray(file.read(size))) < size:
                raise ConfigError("The copy of the weights is cut short.")
            block = torch.frombuffer(data, dtype=torch.uint8)
        backend.store(block)
