"""Recounts everything that the ledger claims, from the tree's nodes and the requests' page tables."""

import copy
from collections import Counter

from ledgerserve.mem_cache.ledger import Ledger
from ledgerserve.mem_cache.radix_tree import Node
from ledgerserve.scheduler.request import Run
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.violation import require


class Auditor:
    def __init__(self, scheduler: Scheduler, slots: int, *, whole_prompts: bool = True) -> None:
        """Without `whole_prompts` it tolerates admission that promises less, to compare such a policy with ours."""
        self._scheduler, self._slots, self._whole_prompts = scheduler, slots, whole_prompts
        self._last_evicted: list[int] = []

    def check(self, pages_in_use: list[tuple[int, list[int]]]) -> None:
        scheduler, ledger = self._scheduler, self._scheduler.ledger
        runs = [*scheduler.running, *scheduler.draining]
        nodes = _walk(ledger)
        locked = _check_locks(runs, nodes)
        cached = [page for node in nodes if node not in locked for page in node.pages]
        held = [page for node in locked for page in node.pages]
        held += [page for run in runs for page in run.lease.pages[run.lease.node.depth :]]
        free, committed = ledger.pool.free_pages(), sum(run.lease.committed for run in runs)
        require(sorted(free + cached + held) == list(range(ledger.pool.capacity)), "a page is lost, or has two owners")
        counted = len(free), len(cached), len(held), committed
        claimed = ledger.pool.free, ledger.cached, ledger.held, ledger.committed
        require(counted == claimed, f"free, cached, held and committed are {counted}, but the ledger says {claimed}")
        require(committed <= len(free) + len(cached), "more pages are promised than are free or cached")
        if cached != self._last_evicted:
            require(sorted(_evict_all(ledger, nodes)) == sorted(cached), "eviction does not free what is cached")
            self._last_evicted = cached
        tables = {run.slot: run.lease.pages for run in runs}
        for slot, pages in pages_in_use:
            require(tables.get(slot, [])[: len(pages)] == pages, "a step in flight uses a page that was let go")
        self._check_requests(runs)

    def _check_requests(self, runs: list[Run]) -> None:
        scheduler, size = self._scheduler, self._scheduler.ledger.page_size
        slots = sorted([*scheduler.free_slots, *(run.slot for run in runs)])
        require(slots == list(range(self._slots)), "a slot is lost, or has two owners")
        placed = [request.id for request in scheduler.waiting] + [r.request.id for r in runs if not r.request.finished]
        require(sorted(placed) == sorted(scheduler.requests), "a request is in no place, or in two")
        for run in scheduler.running:
            lease, request = run.lease, run.request
            require(run.computed <= run.scheduled <= min(request.span, len(lease.pages) * size), "a cursor is astray")
            secured = (len(lease.pages) + lease.committed) * size
            require(secured >= run.prefill_end or not self._whole_prompts, "an admitted prompt is not wholly covered")
            require(secured < request.span + size, "a request was promised more than it can ever use")


def _walk(ledger: Ledger) -> list[Node]:
    """Every node but the root, parents first."""
    nodes = [ledger.tree.root]
    for parent in nodes:
        for key, child in parent.children.items():
            sound = (
                child.parent is parent
                and child.depth - parent.depth == len(child.pages) > 0
                and len(child.tokens) == len(child.pages) * ledger.page_size
                and key[1] == child.tokens[: ledger.page_size].tobytes()
            )
            require(sound, "a node disagrees with its place in the tree")
            nodes.append(child)
    return nodes[1:]


def _check_locks(runs: list[Run], nodes: list[Node]) -> Counter[Node]:
    """How many requests pass through each node that any does."""
    locks: Counter[Node] = Counter()
    for run in runs:
        path, node = [], run.lease.node
        while node.parent is not None:
            path.append(node)
            node = node.parent
        locks.update(path)
        shared = [page for node in reversed(path) for page in node.pages]
        require(run.lease.pages[: len(shared)] == shared, "a page table differs from its path in the tree")
    require(locks == {node: node.locks for node in nodes if node.locks}, "the tree's locks are not those of requests")
    return locks


def _evict_all(ledger: Ledger, nodes: list[Node]) -> list[int]:
    """The pages that a copy of the tree really gives up, when asked for all that the ledger calls cached."""
    # Copied here node by node, because `deepcopy` would recurse as deep as the tree.
    twins = {node: copy.copy(node) for node in (ledger.tree.root, *nodes)}
    for twin in twins.values():
        twin.parent = twin.parent and twins[twin.parent]
        twin.children = {key: twins[child] for key, child in twin.children.items()}
        twin.pages, twin.tokens = twin.pages[:], twin.tokens[:]
    return copy.deepcopy(ledger.tree, {id(node): twin for node, twin in twins.items()}).evict(ledger.cached)
