"""Packs tensors over the weights that are in place, by making again the loader's calls that read them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from ledgerserve.architectures.parts import Shard
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.model_source import build_model
from ledgerserve.model_executor.weights.checkpoint import TORCH_DTYPES, RandomWeights
from ledgerserve.model_executor.weights.formats.rounded import round_rows
from ledgerserve.model_executor.weights.loader import LoadPlanner, WeightLoader
from ledgerserve.model_executor.weights.record import Call, LoadRecord, observed
from ledgerserve.model_executor.weights.weight import Encoding, Weight

_FILLERS = 5  # 16 bits of a packed row come out alike for all of them less often than once in 10**12.


class _Pack(NamedTuple):
    """One call of the loader: a vector, or a matrix such as q, k and v together."""

    call: Call
    names: frozenset[str]
    blocks: range  # Of the back end's memory.


class _Source(RandomWeights):
    """The tensors that have come, and random ones in place of the others."""

    def __init__(self, record: LoadRecord, tensors: Mapping[str, Tensor], filler: int = 0) -> None:
        super().__init__("float32", filler)
        self._record, self._tensors, self._scale = record, tensors, 2.0**filler

    def has(self, name: str) -> bool:
        return ".experts." in name or name in self._record.names

    def encoding(self, name: str) -> Encoding | None:
        return self._record.encodings.get(name)

    def read(self, name: str, shape: tuple[int, ...], *, lazily: bool) -> Weight:
        if (tensor := self._tensors.get(name)) is None:
            filler = super().read(name, shape, lazily=lazily)
            assert isinstance(filler, Tensor)
            tensor = filler * self._scale
        encoding = self.encoding(name)
        return round_rows(tensor, encoding) if encoding else tensor.contiguous()


class Repacker:
    """A tensor is staged in host memory until those that are packed with it have come too."""

    def __init__(self, backend: Backend[Any, Any], record: LoadRecord) -> None:
        self._backend, self._record = backend, record
        self.staged: dict[str, Tensor] = {}
        self._stale: set[int] = set()  # The packs that have staged tensors.
        source, calls = _Source(record, {}), list[Call]()
        build_model(replace(record.spec, shard=Shard()), whole := LoadPlanner(source))
        build_model(record.spec, observed(LoadPlanner(source), calls.append))
        self.shapes = whole.shapes
        self._packs: list[_Pack] = []
        self._packs_of = defaultdict[str, list[int]](list)
        for call, blocks in zip(calls, record.blocks, strict=True):
            call(planner := LoadPlanner(source))
            for name in planner.shapes:
                self._packs_of[name].append(len(self._packs))
            self._packs.append(_Pack(call, frozenset(planner.shapes), blocks))
        self.names = frozenset(self._packs_of)  # This rank's.

    def stage(self, tensors: Mapping[str, Tensor], *, pack: bool) -> None:
        """Copies those that it cannot pack at once."""
        self.staged |= tensors
        self._stale.update(at for name in tensors for at in self._packs_of[name])
        try:
            if pack:
                self.pack(partial=False)
        finally:
            self.staged |= {name: tensor.clone() for name, tensor in tensors.items() if name in self.staged}

    def pack(self, *, partial: bool) -> None:
        """With `partial`, the tensors that have not come keep their values."""
        for at in sorted(self._stale):
            pack = self._packs[at]
            if pack.names <= self.staged.keys():
                self._run(pack)
            elif partial:
                self._run_partly(pack)
            else:
                continue
            self._stale.remove(at)
            for name in pack.names:
                if self._stale.isdisjoint(self._packs_of[name]):
                    self.staged.pop(name, None)

    def after_reload(self) -> None:
        """The memory is there again, with anything in it."""
        self._stale = {at for name in self.staged for at in self._packs_of[name]}
        for pack in self._packs:
            if not pack.names:
                self._run(pack)

    def clear(self) -> None:
        self.staged, self._stale = {}, set()

    def _run(self, pack: _Pack, filler: int = 0) -> None:
        source, dtype = _Source(self._record, self.staged, filler), TORCH_DTYPES[self._record.spec.dtype]
        with self._backend.writing_over(pack.blocks):
            pack.call(WeightLoader(source, self._backend, dtype, lambda done, total: None, 0))

    def _run_partly(self, pack: _Pack) -> None:
        """Each back end and number format has its own layout, and rounded weights cannot be read back.

        But all pack each row by itself. So the bytes that vary with the absent tensors' filler are theirs, and stay.
        """
        memory = [block.view(torch.int16) for block in self._backend.weight_blocks(pack.blocks)]
        before = [block.clone() for block in memory]
        self._run(pack)
        first, theirs = [block.clone() for block in memory], [torch.zeros_like(one, dtype=torch.bool) for one in memory]
        for filler in range(1, _FILLERS):
            self._run(pack, filler)
            for block, start, varies in zip(memory, first, theirs, strict=True):
                varies |= block != start
        for block, old, varies in zip(memory, before, theirs, strict=True):
            torch.where(varies, old, block, out=block)
