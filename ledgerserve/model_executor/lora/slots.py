"""The adapters that a worker holds. The scheduler says which slot each one goes into."""

from collections import defaultdict
from pathlib import Path
from typing import Generic, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ledgerserve.architectures.lora.adapter import Factors, unpack_factors
from ledgerserve.architectures.lora.modules import (
    EMBEDDING,
    HEAD,
    adaptable_modules,
    check_lora,
    chosen_targets,
    target_of,
)
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.low_rank import BASE, LowRank, SlotMemory
from ledgerserve.model_executor.backends.ops import A, Ints, M
from ledgerserve.model_executor.weights.loader import Pieces, TensorSlice
from ledgerserve.protocol.adapters import AdapterRef
from ledgerserve.protocol.errors import ConfigError, Failure
from ledgerserve.protocol.step import NewSequence


class _Share(NamedTuple):
    """What this rank holds of a module: some of its outputs, or some of its inputs and so a part of a sum."""

    low_rank: LowRank
    axis: int
    kept: NDArray[np.intp] | None  # Along that axis, unless all are.

    def fill(self, slot: int, factors: Factors) -> None:
        # Copies, since they are not aligned in the file.
        a = np.frombuffer(factors.a, np.float32).reshape(factors.rank, -1).copy()
        b = np.frombuffer(factors.b, np.float32).reshape(-1, factors.rank).copy()
        if self.kept is not None:
            a, b = (a.take(self.kept, 1), b) if self.axis else (a, b.take(self.kept, 0))
        self.low_rank.fill(slot, torch.from_numpy(a), torch.from_numpy(b), factors.scale)


class WorkerAdapters(Generic[A, M]):
    """Their memory is apart from the weights', so they keep their content through sleep and weight updates."""

    def __init__(self, config: Config, spec: ModelSpec, backend: Backend[A, M], pieces: Pieces) -> None:
        """`pieces` are all that this rank will load. It allocates nothing large."""
        check_lora(config, spec)
        assert config.max_lora_rank and config.lora_target_modules, "--lora-paths has given them by now"
        self._backend, self._most_rank = backend, config.max_lora_rank
        targets = chosen_targets(spec, config.lora_target_modules)
        self._modules = {name: shape for name, shape in adaptable_modules(spec).items() if target_of(name) in targets}
        # The embedding and the head have an adapter each, even where they are one matrix.
        self._in_layers = {f"{name}.weight": name for name in self._modules.keys() - {EMBEDDING, HEAD}}
        here = {EMBEDDING: spec.own_layers.start == 0, HEAD: spec.own_layers.stop == len(spec.layers)}
        self._ends = [name for name in here if here[name] and name in self._modules]
        shapes = [piece.matrix_shape for piece in pieces if piece.name in self._in_layers]
        shapes += [self._modules[name] for name in self._ends]
        self._memory = SlotMemory(shapes, config.adapter_slots, self._most_rank, backend.adapter_dtype)
        self.nbytes = self._memory.nbytes
        self._shares: dict[str, list[_Share]] = defaultdict(list)
        self._digests: list[bytes | None] = [None] * config.adapter_slots
        # These two are by a sequence's slot.
        self._chosen = np.full(config.max_running_requests, BASE, np.int32)
        self._failures: dict[int, Failure] = {}

    # While the model loads.

    def allocate(self) -> None:
        self._memory.allocate(self._backend.reserve)

    def attach(self, matrix: M, pieces: Pieces) -> M:
        """`pieces` give its outputs side by side."""
        low_ranks, first = [], 0
        for piece in pieces:
            if module := self._in_layers.get(piece.name):
                low_ranks.append(self._add_share(module, first, piece))
            first += piece.matrix_shape[0]
        return self._backend.adapted(matrix, low_ranks) if low_ranks else matrix

    def attach_ends(self, embedding: M | None, head: M | None) -> tuple[M | None, M | None]:
        def attach(matrix: M | None, module: str) -> M | None:
            if matrix is None or module not in self._ends:
                return matrix
            return self._backend.adapted(matrix, [self._add_share(module, 0, TensorSlice("", self._modules[module]))])

        return attach(embedding, EMBEDDING), attach(head, HEAD)

    def _add_share(self, module: str, first: int, piece: TensorSlice) -> LowRank:
        low_rank = self._memory.take(first, piece.matrix_shape)
        kept = np.concatenate([np.array(part, np.intp) for part in piece.ranges]) if piece.is_cut else None
        self._shares[module].append(_Share(low_rank, piece.axis, kept))
        return low_rank

    # While it serves.

    def fill(self, new: NewSequence) -> None:
        """Loads its adapter unless that is there. If it cannot, the sequence runs as the base, and its rows fail."""
        self._chosen[new.slot] = BASE
        self._failures.pop(new.slot, None)
        if new.adapter is None:
            return
        assert new.adapter_slot is not None, f"slot {new.slot} was added without an adapter slot"
        try:
            if self._digests[new.adapter_slot] != new.adapter.digest:
                self._load(new.adapter_slot, new.adapter)
            self._chosen[new.slot] = new.adapter_slot
        except (ConfigError, MemoryError, OSError) as error:
            self._failures[new.slot] = Failure(
                f"A worker cannot read the server's copy of the adapter {new.adapter.name!r}: "
                f"{str(error) or 'there is no memory for it'}. Unload it, and load it again."
            )

    def of(self, slots: Ints) -> Ints | None:
        """For `Batch.adapters`, from the sequences' slots."""
        chosen = self._chosen[slots]
        return chosen if chosen.max(initial=BASE) != BASE else None

    def failures(self, slots: list[int]) -> dict[int, Failure]:
        """By row."""
        failed = self._failures
        return {row: failed[slot] for row, slot in enumerate(slots) if slot in failed} if failed else {}

    def _load(self, slot: int, adapter: AdapterRef) -> None:
        self._digests[slot] = None
        modules = unpack_factors(Path(adapter.file).read_bytes(), adapter.digest)
        assert modules.keys() <= self._modules.keys() and all(one.rank <= self._most_rank for one in modules.values())
        for module, shares in self._shares.items():
            for share in shares:
                if module in modules:
                    share.fill(slot, modules[module])
                else:
                    share.low_rank.clear(slot)
        self._digests[slot] = adapter.digest
