"""Turns each change of a tree into a KV event."""

from dataclasses import dataclass

from ledgerserve.mem_cache.node import Node
from ledgerserve.protocol.adapters import AdapterRef
from ledgerserve.protocol.kv_events import (
    BlockRemoved,
    BlockStored,
    KvEvent,
    Medium,
    block_hashes,
    page_digests,
    root_digest,
)


@dataclass
class EventLog:
    events: list[KvEvent]  # The tiers share one list, which keeps their events in order.
    medium: Medium
    namespaced: bool  # Dynamo's format.

    def stored(self, node: Node, adapter: AdapterRef | None) -> None:
        assert node.parent is not None
        salt, page_size, above = node.key[0], len(node.tokens) // len(node.pages), node.parent.digests[-1:]
        node.digests = page_digests(above[0] if above else root_digest(salt), node.tokens, page_size, node.key[2])
        parent = self._hashes(above, salt)[0] if above else None
        hashes, labels = self._hashes(node.digests, salt), (salt or None, adapter.name if adapter else None)
        self.events.append(BlockStored(hashes, parent, list(node.tokens), page_size, None, self.medium, *labels))

    def removed(self, node: Node, kept: int) -> None:
        self.events.append(BlockRemoved(self._hashes(node.digests[kept:], node.key[0]), self.medium))

    def _hashes(self, digests: list[bytes], salt: str) -> list[int]:
        return block_hashes(digests, salt if self.namespaced else "")
