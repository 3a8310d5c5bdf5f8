"""The ledger's pool of adapter slots. All the sequences whose adapters have one content share a slot.

A slot is held while a lease has it or its adapter is pinned. Afterwards it stays cached, to save loading it again.
"""

from dataclasses import dataclass

from ledgerserve.protocol.adapters import AdapterRef
from ledgerserve.protocol.messages import PoolStats


@dataclass(slots=True, eq=False)
class AdapterSlot:
    id: int
    digest: bytes
    leases: int = 0


class AdapterSlots:
    def __init__(self, capacity: int, *, evicts_by_use: bool = True) -> None:
        """It evicts the least recently used, or else the first that was filled."""
        self.capacity, self._evicts_by_use = capacity, evicts_by_use
        self.free = list(reversed(range(capacity)))
        self.filled: dict[bytes, AdapterSlot] = {}  # By digest, the oldest first.
        self.cached: dict[bytes, AdapterSlot] = {}  # Those that are not held, the coldest first.
        self.pinned: set[bytes] = set()

    def stats(self) -> PoolStats:
        return PoolStats(self.capacity, len(self.free), len(self.cached), len(self.filled) - len(self.cached), 0)

    def has_room(self, adapter: AdapterRef) -> bool:
        return adapter.digest in self.filled or bool(self.free or self.cached)

    def take(self, adapter: AdapterRef) -> AdapterSlot:
        if adapter.digest not in self.filled:
            if not self.free:
                order = self.cached if self._evicts_by_use else self.filled
                self._evict(next(digest for digest in order if digest in self.cached))
            self.filled[adapter.digest] = AdapterSlot(self.free.pop(), adapter.digest)
        self.cached.pop(adapter.digest, None)
        # The registry allows no more either, but one that was unloaded keeps its pin until its sequences have ended.
        if adapter.pinned and len(self.pinned) < self.capacity - 1:
            self.pinned.add(adapter.digest)
        slot = self.filled[adapter.digest]
        slot.leases += 1
        return slot

    def give_back(self, slot: AdapterSlot) -> None:
        slot.leases -= 1
        if not slot.leases and slot.digest not in self.pinned:
            self.cached[slot.digest] = slot

    def forget(self, digest: bytes) -> None:
        """Lifts its pin, and frees its slot unless a lease has that."""
        self.pinned.discard(digest)
        if digest in self.filled and not self.filled[digest].leases:
            self._evict(digest)

    def flush(self) -> None:
        for digest in list(self.cached):
            self._evict(digest)

    def _evict(self, digest: bytes) -> None:
        self.cached.pop(digest, None)
        self.free.append(self.filled.pop(digest).id)
