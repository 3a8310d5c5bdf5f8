"""A stored page holds all layers in their order, while each cache group's pool has records of its own."""

from collections.abc import Sequence

import numpy as np

from ledgerserve.kv_transfer.records import KvLayout, Pool, Records, spans_by_group, width_of
from ledgerserve.protocol.groups import FULL, WINDOW


class WholePages:
    def __init__(self, pools: Sequence[Pool], layout: KvLayout) -> None:
        self._pools, self.width = pools, width_of(layout.page)
        self._spans = spans_by_group(layout)
        self.at_once = min(pools[FULL].at_once, pools[WINDOW].at_once)

    def buffer(self, count: int) -> Records:
        if self._spans[WINDOW]:
            return np.empty((count, self.width), np.uint8)
        return self._pools[FULL].buffer(count)

    async def read(self, pages: Sequence[int], window_pages: Sequence[int]) -> Records:
        if not self._spans[WINDOW]:
            return await self._pools[FULL].read(pages)
        whole = self.buffer(len(pages))
        for group, ids in (FULL, pages), (WINDOW, window_pages):
            records = await self._pools[group].read(ids)
            for source, target, size in self._spans[group]:
                whole[:, target : target + size] = records[:, source : source + size]
        return whole

    def part(self, whole: Records, group: int) -> Records:
        """One group's records."""
        if self._pools[group].width == self.width:
            return whole
        records = self._pools[group].buffer(len(whole))
        for source, target, size in self._spans[group]:
            records[:, source : source + size] = whole[:, target : target + size]
        return records
