"""Recounts everything that the ledgers claim, from the trees' nodes and the leases."""

import copy
from collections import Counter, OrderedDict
from collections.abc import Iterable

from ledgerserve.mem_cache.group import Group, Hold, Unit
from ledgerserve.mem_cache.ledger import Lease, Ledger
from ledgerserve.mem_cache.node import Node
from ledgerserve.mem_cache.page_pool import PagePool
from ledgerserve.protocol.copies import Copy, Units
from ledgerserve.scheduler.request import Run
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.adapters import check_adapter_slots
from ledgerserve.simulator.groups.base import FakeGroup
from ledgerserve.simulator.violation import require


class Auditor:
    def __init__(
        self,
        scheduler: Scheduler,
        slots: int,
        groups: dict[int, FakeGroup] | None = None,
        *,
        whole_prompts: bool = True,
    ) -> None:
        """Without `whole_prompts` it tolerates admission that promises less, to compare such a policy with ours."""
        self._scheduler, self._slots, self._whole_prompts = scheduler, slots, whole_prompts
        self._groups = groups or {}
        self._last_evicted: dict[Ledger, list[list[int]]] = {}

    def check(self, rows: Iterable[tuple[int, list[int], Units]] = (), copies: Iterable[Copy] = ()) -> None:
        """`rows` are the slots, pages and units of the steps in flight."""
        scheduler = self._scheduler
        runs = [*scheduler.running, *scheduler.draining]
        self._check_ledger(scheduler.ledger, [run.lease for run in runs])
        if scheduler.ledger.adapters.capacity:
            check_adapter_slots(scheduler.ledger.adapters, runs)
        if scheduler.host:
            flights = scheduler.transfers.in_flight.values()
            self._check_ledger(scheduler.host, [flight.host_lease for flight in flights if flight.host_lease])
        leases = {run.slot: run.lease for run in runs}
        for slot, pages, units in rows:
            require(self._has(leases.get(slot), 0, pages, units), "a step in flight uses a page that was let go")
        leases = {run.request.id: run.lease for run in runs}
        for one in copies:
            sound = self._has(leases.get(one.sequence), one.first_page, one.pages, one.units)
            require(sound, "a copy in flight uses a page that was let go")
        self._check_requests(runs)

    def _has(self, lease: Lease | None, first: int, pages: list[int], units: Units) -> bool:
        if lease is None or lease.pages[first : first + len(pages)] != pages:
            return False
        holds = {key: lease.holds[key] for key in units}
        return all(
            {*units[k].values()} <= {*one.ids().values(), *self._groups[k].unlisted(one)} for k, one in holds.items()
        )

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
        everything = [cached]
        for key, group in ledger.groups.items():
            holds = {lease.holds[key]: lease for lease in leases}
            everything.append(_check_group(group, self._groups[key], holds, nodes))
        if everything != self._last_evicted.get(ledger):
            require(_evict_all(ledger, nodes) == list(map(sorted, everything)), "eviction does not free what is cached")
            self._last_evicted[ledger] = everything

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
            for key, hold in lease.holds.items():
                self._groups[key].check(hold, run)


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


def _check_group(group: Group, fake: FakeGroup, holds: dict[Hold, Lease], nodes: list[Node]) -> list[int]:
    """Gives what is cached."""
    holders: dict[Unit, set[Hold]] = {unit: set() for node in nodes for unit in group.units.get(node, {}).values()}
    for hold, lease in holds.items():
        path = set(lease.node.path())
        for unit in hold.pinned.values():
            require(unit in holders and unit.node in path, f"a pinned {group.name} is not on a locked path")
            holders[unit].add(hold)
    require(all(unit.holders == pins for unit, pins in holders.items()), "the pins are not those of leases")
    cached = [unit.id for unit, pins in holders.items() if not pins]
    held = [unit.id for unit, pins in holders.items() if pins]
    held += [id for hold in holds for id in (*hold.own.values(), *fake.unlisted(hold))]
    free, committed = group.pool.free_pages(), sum(hold.committed for hold in holds)
    require(sorted(free + cached + held) == [*range(group.pool.capacity)], f"a {group.name} is lost, or has two owners")
    counted, claimed = (len(cached), len(held), committed), (group.cached, group.held, group.committed)
    require(counted == claimed, f"the {group.name} pool's accounts are {counted}, but the ledger says {claimed}")
    require(committed <= len(free) + len(cached), "more pages are promised than are free or cached")
    useless = any(node.depth not in group.units.get(node, {}) and not (node.children or node.locks) for node in nodes)
    require(not useless, "a tombstone leaf was not reclaimed")
    return cached


def _evict_all(ledger: Ledger, nodes: list[Node]) -> list[list[int]]:
    """Asks a copy of the tree for all that the ledger calls cached. Gives what it frees, in each pool."""
    # Copied here node by node, because `deepcopy` is slow, and would recurse as deep as the tree.
    twins = {node: copy.copy(node) for node in (ledger.tree.root, *nodes)}
    for twin in twins.values():
        twin.parent = twin.parent and twins[twin.parent]
        twin.children = {key: twins[child] for key, child in twin.children.items()}
        twin.pages, twin.tokens, twin.digests = twin.pages[:], twin.tokens[:], []
    known: dict[int, object] = {id(node): twin for node, twin in twins.items()}
    known |= {id(ledger.tree.log): None, id(ledger.pool): PagePool(0)}
    known |= {id(group): _copy_of(group, twins) for group in ledger.groups.values()}
    tree = copy.deepcopy(ledger.tree, known)
    for group in tree.groups:
        group.reclaim = tree.reclaim
    tree.evict(ledger.cached)
    for group in tree.groups:
        group.make_free(group.pool.free + group.cached)
    return [sorted(pool.free_pages()) for pool in (tree.pool, *(group.pool for group in tree.groups))]


def _copy_of(group: Group, nodes: dict[Node, Node]) -> Group:
    twin = copy.copy(group)
    twin.pool, twin.units, units = PagePool(0), {}, dict[Unit, Unit]()
    for node, of_node in group.units.items():
        units |= {unit: Unit(unit.id, depth, nodes[node], unit.kept) for depth, unit in of_node.items()}
        twin.units[nodes[node]] = {depth: units[unit] for depth, unit in of_node.items()}
    twin.spare, twin.kept = (OrderedDict.fromkeys(map(units.__getitem__, order)) for order in (group.spare, group.kept))
    return twin
