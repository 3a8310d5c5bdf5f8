"""Moves memory between the KV pool and the window pool, as the load asks.

A long request needs little of the window pool, and a short one as much as of the KV pool, so no fixed split suits both.
Together the two never take more on any rank than the sizes that they were given.
"""

from ledgerserve.config.settings import Config
from ledgerserve.mem_cache.window import WindowGroup
from ledgerserve.protocol.groups import WINDOW, Exchange, PoolSizes
from ledgerserve.scheduler.scheduler import Scheduler

# A move holds up the steps. Unless nothing else can help, it is made only if this share of the memory is to spare.
WORTH_MOVING = 1 / 16


class Split:
    def __init__(self, config: Config, scheduler: Scheduler, exchange: Exchange) -> None:
        window = scheduler.ledger.groups[WINDOW]
        assert isinstance(window, WindowGroup)
        self._scheduler, self._window, self._exchange = scheduler, window, exchange
        self._step_pages = scheduler.ledger.pages_for(config.decode_lead)  # The most that a decode grows by.
        # Any one sequence fits in this, so the given sizes can always be had again for one that needs them.
        self._reserve = window.full_quota + 2 * self._step_pages + 1

    @classmethod
    def of(cls, config: Config, scheduler: Scheduler, exchange: Exchange | None) -> "Split | None":
        return cls(config, scheduler, exchange) if exchange and exchange.is_possible else None

    def wanted(self) -> PoolSizes | None:
        """None if the pools should stay as they are."""
        scheduler, ledger, window = self._scheduler, self._scheduler.ledger, self._window
        if scheduler.paused or scheduler.sizes.window_pages < self._reserve:
            return None
        margin, sizes = len(scheduler.running) + self._step_pages, ledger.sizes
        price = scheduler.refused_price if scheduler.waiting else PoolSizes(0)

        def room_for(more_pages: int, more_windows: int) -> PoolSizes:
            pages = ledger.held + ledger.committed + more_pages
            pages = max(pages, min(pages + margin, scheduler.sizes.pages))  # No sequence needs more than was given.
            windows = window.held + window.committed + more_windows + margin
            return sizes._replace(pages=pages, window_pages=max(windows, self._reserve))

        running, with_next = room_for(0, 0), room_for(price.pages, price.window_pages)
        with_caches = room_for(price.pages + ledger.cached, price.window_pages + len(window.kept))
        urgent = len(scheduler.running) <= 1
        for need in with_caches, with_next, running:
            if need.at_most(sizes) == need:
                return None
            if self._spare_share(need) >= (0 if urgent and need is not with_caches else WORTH_MOVING):
                return self._filled(need)
        return None

    def _spare_bytes(self, sizes: PoolSizes, unit_bytes: PoolSizes) -> int:
        return self._scheduler.sizes.times(unit_bytes) - sizes.times(unit_bytes)

    def _spare_share(self, sizes: PoolSizes) -> float:
        """On the fullest rank. Negative if they do not fit."""
        if sizes.at_most(self._exchange.most)[:2] != sizes[:2]:
            return -1.0
        given = self._scheduler.sizes._replace(states=0)
        return min(self._spare_bytes(sizes, unit) / given.times(unit) for unit in self._exchange.unit_bytes)

    def _filled(self, sizes: PoolSizes) -> PoolSizes:
        """Each pool gets half of what is to spare."""
        units, most = self._exchange.unit_bytes, self._exchange.most
        more = min(self._spare_bytes(sizes, unit) // 2 // unit.pages for unit in units if unit.pages)
        sizes = sizes._replace(pages=min(sizes.pages + more, most.pages))
        more = min(self._spare_bytes(sizes, unit) // unit.window_pages for unit in units if unit.window_pages)
        return sizes._replace(window_pages=min(sizes.window_pages + more, most.window_pages))
