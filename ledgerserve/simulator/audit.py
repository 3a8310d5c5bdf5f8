"""Recounts everything that the ledgers claim, from the trees' nodes and the leases."""

import copy
from collections import Counter
from collections.abc import Iterable

from ledgerserve.mem_cache.ledger import Lease, Ledger
from ledgerserve.mem_cache.node import Node
from ledgerserve.mem_cache.page_pool import PagePool
from ledgerserve.protocol.copies import Copy
from ledgerserve.scheduler.request import Run
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.violation import require


class Auditor:
    def __init__(self, scheduler: Scheduler, slots: int, *, whole_prompts: bool = True) -> None:
        """Without `whole_prompts` it tolerates admission that promises less, to compare such a policy with ours."""
        self._scheduler, self._slots, self._whole_prompts = scheduler, slots, whole_prompts
        self._last_evicted: dict[Ledger, tuple[list[int], list[int]]] = {}

    def check(self, rows: Iterable[tuple[int, list[int]]] = (), copies: Iterable[Copy] = ()) -> None:
        """`rows` are the slots and pages of the steps in flight."""
        scheduler = self._scheduler
        runs = [*scheduler.running, *scheduler.draining]
        self._check_ledger(scheduler.ledger, [run.lease for run in runs])
        if scheduler.host:
            flights = scheduler.transfers.in_flight.values()
            self._check_ledger(scheduler.host, [flight.host_lease for flight in flights if flight.host_lease])
        tables = {run.slot: run.lease.pages for run in runs}
        for slot, pages in rows:
            require(tables.get(slot, [])[: len(pages)] == pages, "a step in flight uses a page that was let go")
        tables = {run.request.id: run.lease.pages for run in runs}
        for one in copies:
            held = tables.get(one.sequence, [])[one.first_page : one.first_page + len(one.pages)]
            require(held == one.pages, "a copy in flight uses a page that was let go")
        self._check_requests(runs)

    def _check_ledger(self, ledger: Ledger, leases: list[Lease]) -> None:
        nodes = _walk(ledger)
        locked = _check_locks(leases, nodes)
        cached = [page for node in nodes if node not in locked for page in node.pages]
        held = [page for node in locked for page in node.pages]
        held += [page for lease in leases for page in lease.pages[lease.node.depth :]]
        free, committed = ledger.pool.free_pages(), sum(lease.committed for lease in leases)
        require(sorted(free + cached + held) == list(range(ledger.pool.capacity)), "a page is lost, or has two owners")
        counted = len(free), len(cached), len(held), committed
        claimed = ledger.pool.free, ledger.cached, ledger.held, ledger.committed
        require(counted == claimed, f"free, cached, held and committed are {counted}, but the ledger says {claimed}")
        require(committed <= len(free) + len(cached), "more pages are promised than are free or cached")
        cached_states = _check_states(ledger, leases, nodes) if ledger.recurrent else []
        if (cached, cached_states) != self._last_evicted.get(ledger):
            freed = _evict_all(ledger, nodes)
            require(freed == (sorted(cached), sorted(cached_states)), "eviction does not free what is cached")
            self._last_evicted[ledger] = cached, cached_states

    def _check_requests(self, runs: list[Run]) -> None:
        scheduler, size = self._scheduler, self._scheduler.ledger.page_size
        slots = sorted([*scheduler.free_slots, *(run.slot for run in runs)])
        require(slots == list(range(self._slots)), "a slot is lost, or has two owners")
        queued = [*scheduler.blocked, *scheduler.waiting]
        placed = [request.id for request in queued] + [run.request.id for run in runs if not run.request.finished]
        require(sorted(placed) == sorted(scheduler.requests), "a request is in no place, or in two")
        require(scheduler.stats().waiting == len(queued), "a waiting request is not counted")
        largest = max((request.limit for request in scheduler.requests.values()), default=1)
        require(scheduler.floor.largest_request_pages == -(-largest // size), "the floor is not the largest request's")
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


def _check_locks(leases: list[Lease], nodes: list[Node]) -> Counter[Node]:
    """How many leases pass through each node that any does."""
    locks: Counter[Node] = Counter()
    for lease in leases:
        path = list(lease.node.path())
        locks.update(path)
        shared = [page for node in reversed(path) for page in node.pages]
        require(lease.pages[: len(shared)] == shared, "a page table differs from its path in the tree")
    require(locks == {node: node.locks for node in nodes if node.locks}, "the tree's locks are not those of requests")
    return locks


def _check_states(ledger: Ledger, leases: list[Lease], nodes: list[Node]) -> list[int]:
    """Gives the cached slots."""
    pins = Counter(node for lease in leases for node in lease.pins)
    require(pins == {node: node.state_pins for node in nodes if node.state_pins}, "the pins are not those of copies")
    cached = [node.state for node in nodes if node.state is not None and node not in pins]
    held = [node.state for node in pins if node.state is not None]
    held += [slot for lease in leases for slot in (lease.state, *lease.snapshots.values()) if slot is not None]
    free, stats = ledger.states.free_pages(), ledger.state_stats()
    require(sorted(free + cached + held) == list(range(stats.capacity)), "a state is lost, or has two owners")
    counted, claimed = (len(free), len(cached), len(held)), (stats.free, stats.cached, stats.held)
    require(counted == claimed, f"free, cached and held states are {counted}, but the ledger says {claimed}")
    useless = any(node.state is None and not node.children and not node.locks for node in nodes)
    require(not useless, "a tombstone leaf was not reclaimed")
    return cached


def _evict_all(ledger: Ledger, nodes: list[Node]) -> tuple[list[int], list[int]]:
    """Asks a copy of the tree for all that the ledger calls cached. Gives the pages and states that it frees."""
    # Copied here node by node, because `deepcopy` would recurse as deep as the tree.
    twins = {node: copy.copy(node) for node in (ledger.tree.root, *nodes)}
    for twin in twins.values():
        twin.parent = twin.parent and twins[twin.parent]
        twin.children = {key: twins[child] for key, child in twin.children.items()}
        twin.pages, twin.tokens, twin.digests = twin.pages[:], twin.tokens[:], []
    known: dict[int, object] = {id(node): twin for node, twin in twins.items()}
    known |= {
        id(ledger.tree.log): None,
        id(ledger.pool): PagePool(0),
        id(ledger.states): PagePool(ledger.states.capacity),
    }
    tree = copy.deepcopy(ledger.tree, known)
    tree.states.take(ledger.states.capacity)
    tree.evict(ledger.cached)
    tree.evict_states(tree.evictable_states)
    return sorted(tree.pool.free_pages()), sorted(tree.states.free_pages())
