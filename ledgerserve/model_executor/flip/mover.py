"""Moves one rank's weights, KV and recurrent states to the other layout, as bytes, through two buffers of its own."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.distributed.network import Network
from ledgerserve.model_executor.flip.area import Areas, Round
from ledgerserve.model_executor.flip.transit import ALIGNMENT, Transit
from ledgerserve.protocol.groups import STATE
from ledgerserve.protocol.phase import Layout


class _Rows(NamedTuple):
    """Some of a tensor's, along its first axis."""

    of: Tensor
    ids: Tensor

    @property
    def nbytes(self) -> int:
        return len(self.ids) * _row_bytes(self.of)


class Mover:
    """All ranks make theirs together."""

    def __init__(
        self,
        spec: ModelSpec,
        backend: Backend[Any, Any],
        network: Network,
        areas: Areas,
        area: Tensor,
        transit: Transit,
    ) -> None:
        self._spec, self._backend, self._network, self._transit = spec, backend, network, transit
        assert spec.shard.grid is not None
        self._rank, self._peers = spec.shard.grid_rank, range(len(spec.shard.grid.shares))
        self._blocks = _widest(area.view(-1, areas.block_bytes))
        self._slots = {to: self._pool_moves(to) for to in ("tp", "pp")}
        room = min(network.gather_values(len(transit.outgoing), int)) // areas.block_bytes
        self._rounds = {to: list(map(self._own_part, areas.rounds(to, room))) for to in ("tp", "pp")}
        groups = [*spec.groups, STATE]
        own = network.gather_values([self._most_at_once(group) for group in groups], list[int])
        self._at_once = dict(zip(groups, map(min, zip(*own, strict=True)), strict=True))

    def move(self, to: Layout, in_use: dict[int, list[int]]) -> None:
        """`in_use` has each group's pages or states that hold anything."""
        for blocks in self._rounds[to]:
            self._swap(*blocks)
        for group, ids in in_use.items():
            outgoing, incoming = ([self._views(group, slots) for slots in side] for side in self._slots[to])
            for first in range(0, len(ids), self._at_once[group]):
                some = self._backend.upload(np.array(ids[first : first + self._at_once[group]]))
                self._swap(*([[_Rows(view, some) for view in peer] for peer in side] for side in (outgoing, incoming)))

    def _swap(self, outgoing: list[list[_Rows]], incoming: list[list[_Rows]]) -> None:
        """Both by peer. What leaves is in a buffer before anything is written."""
        for rows, packed in _packed(outgoing, self._transit.outgoing):
            torch.index_select(rows.of, 0, rows.ids, out=packed)
        sent, received = (
            [sum(_padded(rows.nbytes) for rows in peer) for peer in side] for side in (outgoing, incoming)
        )
        self._network.all_to_all(self._transit.incoming, self._transit.outgoing, received, sent)
        for rows, packed in _packed(incoming, self._transit.incoming):
            rows.of.index_copy_(0, rows.ids, packed)

    def _own_part(self, moves: Round) -> tuple[list[list[_Rows]], list[list[_Rows]]]:
        def blocks(ids: list[int]) -> list[_Rows]:
            return [_Rows(self._blocks, self._backend.upload(np.array(ids)))] if ids else []

        own, pairs = self._rank, moves.items()
        return (
            [blocks([at for (to, _), (rank, at) in pairs if (rank, to) == (own, peer)]) for peer in self._peers],
            [blocks([at for (to, at), (rank, _) in pairs if (rank, to) == (peer, own)]) for peer in self._peers],
        )

    def _pool_moves(self, to: Layout) -> tuple[list[list[int]], list[list[int]]]:
        """By peer: the slots of the pools whose cells go there, and those that its cells come into, in one order."""
        grid, spec = self._spec.shard.grid, self._spec
        assert grid is not None
        outgoing, incoming = list[list[int]](), list[list[int]]()
        for peer in self._peers:
            for side, layout in (outgoing, "tp" if to == "pp" else "pp"), (incoming, to):
                ours = spec.pool_slots(piped=layout == "pp")
                theirs = grid.cells(peer, "tp" if layout == "pp" else "pp") if peer != self._rank else []
                side.append([ours[cell] for cell in theirs if cell in ours])
        return outgoing, incoming

    def _views(self, group: int, slots: list[int]) -> list[Tensor]:
        """Made anew each time, since the pools change their sizes."""
        backend, places = self._backend, self._spec.pool_places
        views = []
        for rows, state in (places[slot] for slot in slots):
            if group == STATE:
                views += [] if state is None else backend.state_views(state)
            else:
                views += [
                    view for row in rows if backend.kv_shapes[row].group == group for view in backend.kv_views(row)
                ]
        return [_widest(view) for view in views if _row_bytes(view)]

    def _most_at_once(self, group: int) -> int:
        sides = ([view for slots in side for view in self._views(group, slots)] for side in self._slots["pp"])
        room = len(self._transit.outgoing)
        return min((room - ALIGNMENT * len(views)) // max(sum(map(_row_bytes, views)), 1) for views in sides)


def _packed(by_peer: list[list[_Rows]], buffer: Tensor) -> Iterator[tuple[_Rows, Tensor]]:
    offset = 0
    for rows in (rows for peer in by_peer for rows in peer):
        yield rows, buffer[offset : offset + rows.nbytes].view(rows.of.dtype).view(len(rows.ids), *rows.of.shape[1:])
        offset += _padded(rows.nbytes)


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT


def _row_bytes(view: Tensor) -> int:
    return math.prod(view.shape[1:]) * view.element_size()


def _widest(view: Tensor) -> Tensor:
    """Torch copies element by element."""
    common = math.gcd(8, view.shape[-1], view.storage_offset(), *view.stride()[:-1])
    return view.view({8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}[common])
