"""Shares one budget among several models. It is given their state, and says what should move.

An ask is funded from what no one holds, then from other tenants' caches, then from their weights, the coldest first.
It is funded whole or not at all. Sizes are bytes of weights and pools.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class TenantView:
    weight_bytes: int
    step_bytes: int  # What it asks for at a time when its pools are tight.
    held_bytes: int = 0  # 0 while it sleeps.
    floor_bytes: int = 0
    busy: bool = False  # It has requests that it has taken in.
    needed_bytes: int = 0  # Unless 0, requests wait outside until it is granted this,
    waiting_s: float = 0.0  # and the oldest came then.
    wanted_bytes: int = 0  # What would spare it evictions.
    queueing: bool = False  # Requests that it has taken in wait for room.
    stranded: bool = False  # It has not shown what it holds, so it neither gives nor gets.
    woke_s: float = 0.0
    used_s: float = 0.0

    @property
    def least_bytes(self) -> int:
        """A busy tenant's floor rises while it is being shrunk."""
        return min(self.floor_bytes + self.step_bytes * self.busy, self.held_bytes)


class Move(NamedTuple):
    tenant: int
    to_bytes: int  # 0 is sleep.


@dataclass(frozen=True)
class Decision:
    gives: list[Move] = field(default_factory=list)
    grant: Move | None = None  # Made only once every give has been reported.
    draining: frozenset[int] = frozenset()  # These take no new requests, so that they can give later.


@dataclass(frozen=True)
class Policy:
    budget_bytes: int
    dwell_s: float
    idle_s: float | None = None  # After this long unused, a tenant sleeps unasked.

    def decide(self, tenants: Sequence[TenantView], now_s: float) -> Decision:
        """Requests that wait outside come first, the oldest first. Nothing overtakes them, so none starves."""
        sound = [index for index, tenant in enumerate(tenants) if not tenant.stranded]
        reachable = self.budget_bytes - sum(tenant.held_bytes for tenant in tenants if tenant.stranded)
        askers = [index for index in sound if 0 < tenants[index].needed_bytes <= reachable]
        if askers:
            return self._let_in(tenants, min(askers, key=lambda index: tenants[index].waiting_s), now_s)
        for index in sorted(sound, key=lambda index: _pool_bytes(tenants[index])):
            if decision := self._grow(tenants, index, now_s):
                return decision
        unused = [index for index in sound if self.idle_s and _is_cold(tenants[index], now_s, self.idle_s)]
        return Decision([Move(index, 0) for index in unused if tenants[index].held_bytes])

    def reclaim(self, tenants: Sequence[TenantView]) -> list[Move] | None:
        """What brings the tenants within a budget that an operator has lowered. None if nothing can."""
        return self._fund(tenants, None, 0, lambda donor: donor.least_bytes, lambda donor: not donor.busy)

    def _let_in(self, tenants: Sequence[TenantView], index: int, now_s: float) -> Decision:
        def has_dwelt(donor: TenantView) -> bool:
            return now_s - donor.woke_s >= self.dwell_s

        asker = tenants[index]
        ask = max(asker.needed_bytes - asker.held_bytes, 0)
        gives = self._fund(tenants, index, ask, lambda d: d.least_bytes, lambda d: not d.busy and has_dwelt(d))
        if gives is not None:
            return Decision(gives, Move(index, asker.held_bytes + ask))
        # The order is one that requests cannot change, or a tenant that has drained could be let off again.
        short, draining = ask - self._free_bytes(tenants), set()
        for donor in sorted(_donors(tenants, index), key=lambda donor: tenants[donor].woke_s):
            if short > 0 and has_dwelt(tenants[donor]):
                draining.add(donor)
            short -= tenants[donor].held_bytes
        return Decision(draining=frozenset(draining))

    def _grow(self, before: Sequence[TenantView], index: int, now_s: float) -> Decision | None:
        """Each step is an ask of its own. Those before the first refusal are carried out together."""
        tenants = list(before)
        while 0 < (asker := tenants[index]).held_bytes < asker.wanted_bytes:
            if (gives := self._fund_step(tenants, index, now_s)) is None:
                break
            for moved, to_bytes in (*gives, Move(index, asker.held_bytes + asker.step_bytes)):
                tenants[moved] = replace(tenants[moved], held_bytes=to_bytes)
        if tenants[index] is before[index]:
            return None
        gives = [Move(at, now.held_bytes) for at, now in enumerate(tenants) if now.held_bytes < before[at].held_bytes]
        return Decision(gives, Move(index, tenants[index].held_bytes))

    def _fund_step(self, tenants: Sequence[TenantView], index: int, now_s: float) -> list[Move] | None:
        """Tenants in use even out their pools. A cold one gives all its cache, and its weights to end a queue."""
        asker, awake = tenants[index], [tenant for tenant in tenants if tenant.held_bytes]
        share = (self.budget_bytes - sum(tenant.weight_bytes for tenant in awake)) // len(awake)
        below_share = _pool_bytes(asker) + asker.step_bytes <= share

        def keeps(donor: TenantView) -> int:
            if _is_cold(donor, now_s, self.dwell_s):
                return donor.least_bytes
            return max(donor.least_bytes, donor.weight_bytes + share) if below_share else donor.held_bytes

        def may_sleep(donor: TenantView) -> bool:
            return asker.queueing and _is_cold(donor, now_s, self.dwell_s)

        return self._fund(tenants, index, asker.step_bytes, keeps, may_sleep)

    def _fund(
        self,
        tenants: Sequence[TenantView],
        asker: int | None,
        ask: int,
        keeps: Callable[[TenantView], int],
        may_sleep: Callable[[TenantView], bool],
    ) -> list[Move] | None:
        donors = sorted(_donors(tenants, asker), key=lambda donor: (tenants[donor].busy, tenants[donor].used_s))
        caches = {donor: max(tenants[donor].held_bytes - keeps(tenants[donor]), 0) for donor in donors}
        short, gives = ask - self._free_bytes(tenants), []
        for donor in donors:
            if short > sum(caches.values()) and may_sleep(tenants[donor]):
                gives.append(Move(donor, 0))
                short -= tenants[donor].held_bytes
                del caches[donor]
        for donor, cache in caches.items():
            if (taken := min(cache, short)) > 0:
                gives.append(Move(donor, tenants[donor].held_bytes - taken))
                short -= taken
        return None if short > 0 else gives

    def _free_bytes(self, tenants: Sequence[TenantView]) -> int:
        return self.budget_bytes - sum(tenant.held_bytes for tenant in tenants)


def _donors(tenants: Sequence[TenantView], asker: int | None) -> list[int]:
    return [
        index for index, tenant in enumerate(tenants) if index != asker and tenant.held_bytes and not tenant.stranded
    ]


def _pool_bytes(tenant: TenantView) -> int:
    return tenant.held_bytes - tenant.weight_bytes


def _is_cold(tenant: TenantView, now_s: float, for_s: float) -> bool:
    return not (tenant.busy or tenant.needed_bytes) and now_s - max(tenant.used_s, tenant.woke_s) >= for_s
