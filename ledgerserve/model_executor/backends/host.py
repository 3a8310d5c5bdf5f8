"""What the back ends in host memory share: where their weights, KV and recurrent states are kept."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import chain

import torch
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.model_executor.backends.base import Backend, move_rows
from ledgerserve.model_executor.backends.host_kv import HostKv
from ledgerserve.model_executor.backends.host_store import Arena, HostPool, total
from ledgerserve.model_executor.backends.ops import A, M
from ledgerserve.model_executor.backends.reference_recurrence import States
from ledgerserve.protocol.groups import FULL


class HostBackend(Backend[A, M]):
    device = "cpu"

    def __init__(self, spec: ModelSpec, kv: HostKv) -> None:
        self._arena, self._adapter_arena, self._host_kv = Arena(), Arena(), kv
        self.kv_shapes, self.kv_row_bytes = spec.kv, kv.row_bytes
        self._paged = [kv.of_group(group) for group in spec.groups]
        self._page_rows: list[tuple[Callable[[], Tensor], int]] = []
        self._state_pool = None if spec.state is None else States(spec.state)

    @property
    def _states(self) -> States:
        assert self._state_pool is not None
        return self._state_pool

    @property
    def _pools(self) -> list[HostPool]:
        return [*chain(*self._paged), *(self._state_pool.pools if self._state_pool else ())]

    def store(self, values: Tensor) -> Tensor:
        if not values.numel():
            return values
        return torch.from_numpy(self._arena.take(values.nbytes)).view(values.dtype).view(values.shape).copy_(values)

    def vector(self, values: Tensor) -> Tensor:
        return self.store(values.float())

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(self._adapter_arena.take(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)

    def expect_weights(self, size: int) -> None:
        self._arena.expect(size)

    def release_weights(self) -> None:
        self._arena.release()

    def weight_blocks(self, which: range | None = None) -> list[Tensor]:
        return list(map(torch.from_numpy, self._arena.blocks.select(which)))

    @property
    def weight_block_count(self) -> int:
        return len(self._arena.blocks.handed)

    def writing_over(self, blocks: range) -> AbstractContextManager[None]:
        return self._arena.blocks.reusing(blocks)

    def take_weights(self, size: int) -> Tensor:
        return torch.from_numpy(self._arena.take(size))

    def storing_in(self, memory: Tensor) -> AbstractContextManager[None]:
        return self._arena.blocks.carving(memory.numpy())

    def constant_bytes(self) -> int:
        return self._arena.size + self._adapter_arena.size + sum(pool.constant_bytes for pool in self._pools)

    def resident_bytes(self) -> int | None:
        pools = [pool.resident_bytes() for pool in self._pools]
        return total([arena.resident_bytes() for arena in (self._arena, self._adapter_arena)] + pools)

    def most_pages(self, group: int = FULL) -> int:
        return min((pool.most for pool in self._host_kv.of_group(group)), default=self._host_kv.limit)

    def allocate_kv(self, pages: int, group: int = FULL) -> None:
        self._arena.trim()
        self._adapter_arena.trim()
        for pool in self._paged[group]:
            pool.resize(pages)

    def add_page_rows(self, width: int, before: int) -> Callable[[], Tensor]:
        pool = HostPool(1, lambda pages: 4 * width * (before + pages))

        def table() -> Tensor:
            return torch.from_numpy(pool.reserved).view(torch.float32).view(-1, width)

        self._paged[FULL].append(pool)
        self._page_rows.append((table, before))
        return table

    def move_pages(self, moves: dict[int, int], group: int = FULL) -> None:
        self._move_kv(moves, group)
        if group == FULL:
            move_rows([table()[before:] for table, before in self._page_rows], moves)

    def _move_kv(self, moves: dict[int, int], group: int) -> None:
        move_rows(self.kv_pools(group), moves)

    def allocate_states(self, slots: int) -> None:
        self._states.resize(slots)

    def copy_state(self, source: int, target: int) -> None:
        self._states.copy(source, target)

    def state_views(self, at: int) -> list[Tensor]:
        return [pool[at].view(torch.uint8) for pool in (self._states.inputs, self._states.matrices)]

    def state_pools(self) -> list[Tensor]:
        return [
            view for at in range(len(self._states.inputs) if self._state_pool else 0) for view in self.state_views(at)
        ]
