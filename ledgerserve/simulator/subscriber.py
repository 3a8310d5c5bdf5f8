"""Applies KV events as a router would, and compares what it then believes with the trees."""

from ledgerserve.mem_cache.ledger import Ledger
from ledgerserve.mem_cache.node import Node
from ledgerserve.protocol.kv_events import (
    BlockRemoved,
    BlockStored,
    KvEvent,
    Medium,
    block_hashes,
    page_digests,
    root_digest,
)
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.violation import require

Blocks = dict[int, tuple[int | None, list[int]]]  # By hash: its parent's, and its tokens.


class Subscriber:
    def __init__(self, scheduler: Scheduler, *, namespaced: bool) -> None:
        self._ledgers: dict[Medium, Ledger | None] = {"GPU": scheduler.ledger, "CPU_PINNED": scheduler.host}
        self._blocks: dict[Medium, Blocks] = {medium: {} for medium in self._ledgers}
        self._namespaced = namespaced

    def hear(self, events: list[KvEvent]) -> None:
        for event in events:
            if isinstance(event, BlockStored):
                blocks, parent, size = self._blocks[event.medium], event.parent_block_hash, event.block_size
                for index, block in enumerate(event.block_hashes):
                    require(parent is None or parent in blocks, "an event stored a block before its parent")
                    require(block not in blocks, "an event stored a block twice")
                    blocks[block], parent = (parent, event.token_ids[index * size : (index + 1) * size]), block
            elif isinstance(event, BlockRemoved):
                for block in event.block_hashes:
                    require(self._blocks[event.medium].pop(block, None), "an event removed a block that was not there")
            else:
                self._blocks = {medium: {} for medium in self._ledgers}

    def check(self) -> None:
        for medium, ledger in self._ledgers.items():
            require(self._blocks[medium] == (self._walk(ledger) if ledger else {}), "events drifted from the cache")

    def _walk(self, ledger: Ledger) -> Blocks:
        blocks: Blocks = {}
        size, roots = ledger.page_size, ledger.tree.root.children.values()
        stack: list[tuple[Node, bytes, int | None]] = [(node, root_digest(node.key[0]), None) for node in roots]
        while stack:
            node, digest, parent = stack.pop()
            digests = page_digests(digest, node.tokens, size, node.key[2])
            for index, block in enumerate(block_hashes(digests, node.key[0] if self._namespaced else "")):
                blocks[block], parent = (parent, list(node.tokens[index * size : (index + 1) * size])), block
            stack += [(child, digests[-1], parent) for child in node.children.values()]
        return blocks
