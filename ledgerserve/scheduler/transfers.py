"""Which copies to make, and holding both their ends. Every copy belongs to a run, whose lease is the device's end.

The host tier is a second ledger with a tree of its own, so the other end of a backup or a load is a lease too.
"""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import msgspec

from ledgerserve.config.settings import Config
from ledgerserve.mem_cache.ledger import Lease, Ledger
from ledgerserve.protocol.copies import TIER_TIMEOUT_S, Copy, CopyDone, CopyKind, Units
from ledgerserve.protocol.groups import Moves
from ledgerserve.scheduler.request import Run

# A slow disk may hold up this much of each pool and of the slots before stores are skipped.
STORE_SHARE = 0.5
LEARNING_RATE = 0.2


@dataclass(slots=True)
class Flight:
    copy: Copy  # With the ids that it began with. A resize may have moved them since.
    run: Run
    host_lease: Lease | None
    deadline_s: float = math.inf  # Its copier ends it by then, unless that is stuck.
    cancelled: bool = False


class Transfers:
    def __init__(self, config: Config, ledger: Ledger, host: Ledger | None) -> None:
        self.in_flight: dict[int, Flight] = {}
        self.unstarted: list[Copy] = []  # These three are for the step loop to take.
        self.cancelled: list[int] = []
        self.ended: list[CopyDone] = []
        self._ledger, self._host, self._slots = ledger, host, config.max_running_requests
        self._fetches, self._stores = config.fetches_from_storage, config.stores_to_storage
        self._transfer_timeout_s = config.disaggregation_timeout
        self._ids = itertools.count()
        self._seconds_per_token: dict[str, float] = {}  # Measured: of "prefill", and of each kind of load.

    def counts(self) -> dict[CopyKind, int]:
        return dict(Counter(flight.copy.kind for flight in self.in_flight.values())) if self.in_flight else {}

    def awaiting_peer(self) -> set[Run]:
        """The runs that can go no further until the other server acts, which may be never."""
        runs = {flight.run for flight in self.in_flight.values() if flight.copy.kv_transfer}
        return {run for run in runs if run.computed == run.scheduled and not run.longest_chunk(self._ledger.page_size)}

    def receivers(self) -> set[Run]:
        return {flight.run for flight in self.in_flight.values() if flight.copy.kind == "receive"}

    def take_unstarted(self, now_s: float) -> Copy:
        copy = self.unstarted.pop(0)
        self.in_flight[copy.id].deadline_s = now_s + (self._transfer_timeout_s if copy.kv_transfer else TIER_TIMEOUT_S)
        return copy

    def excused(self, now_s: float) -> set[int]:
        """The sequences that have copies in flight, and none of them overdue."""
        overdue = {flight.copy.sequence for flight in self.in_flight.values() if flight.deadline_s < now_s}
        return {flight.copy.sequence for flight in self.in_flight.values()} - overdue

    def follow(self, moves: Moves) -> None:
        """After a resize. The workers see to the copies that they have been given."""
        self.unstarted = [copy.follow(moves) for copy in self.unstarted]

    def sources(self, run: Run) -> list[CopyKind]:
        """Where a run that was just admitted may find more of its prefix, nearest first."""
        request = run.request
        has: dict[CopyKind, bool] = {
            "load": self._host is not None and not request.avoids_tiers,
            "fetch": self._fetches and not request.avoids_tiers,
            "receive": request.receives,
        }
        return [kind for kind in has if has[kind]]

    def load(self, run: Run) -> bool:
        """Starts a copy from the run's next source that has anything to give. False once there is none."""
        request, size = run.request, self._ledger.page_size
        first, end = run.computed // size, request.prefix_limit(size) // size
        while run.sources:
            kind = run.sources.pop(0)
            if kind == "receive":
                # Even with nothing to ask for: the prefill side is waiting to hear.
                self._start_inward(
                    kind, run, end, inputs=request.inputs.prefix(end * size), kv_transfer=request.kv_transfer
                )
                request.kv_transfer = None
                return True
            if first < end and self._beats_computing(kind):
                if kind == "fetch" and self._start_inward(kind, run, end, inputs=request.inputs.prefix(end * size)):
                    return True
                if kind == "load" and self._load_from_host(run, first, end):
                    return True
        return False

    def send(self, run: Run) -> None:
        """On the prefill side: passes on the pages that are complete."""
        request, kv_transfer = run.request, run.request.kv_transfer
        if kv_transfer is None or not kv_transfer.asked:
            return
        end = run.computed // self._ledger.page_size
        if (last := end == kv_transfer.end_page) or end > kv_transfer.first_page:
            first = min(kv_transfer.first_page, end)
            # The other groups go with the last page. A send with no page at all means that decode has everything.
            holds = run.lease.holds if last and first < end else {}
            units = {group: hold.current(end) for group, hold in holds.items()}
            self._start(
                "send", run, first, end, units=units, kv_transfer=kv_transfer, last=last, cached_tokens=run.cached
            )
            request.kv_transfer = msgspec.structs.replace(kv_transfer, first_page=end)

    def save(self, run: Run) -> None:
        """Writes a stopped run's pages through to the tiers. Until it stopped, nothing could evict them."""
        stores = self._stores and self._has_room_to_store()
        if not (self._host or stores):
            return
        size, lease = self._ledger.page_size, run.lease
        depth, units = run.confirmed // size, {}
        for group, hold in lease.holds.items():  # From its hit on, as earlier turns saved their own.
            units[group] = hold.offer(lease.node, hold.group.needs(run.cached // size).start, depth)
            depth = max(units[group], default=0)
        units = {group: {at: id for at, id in ids.items() if at <= depth} for group, ids in units.items()}
        if depth and self._host:
            self._back_up(run, self._host, depth, units)
        if depth and stores:
            self._start("store", run, 0, depth, units=units, inputs=run.request.inputs.prefix(depth * size))

    def cancel(self, run: Run) -> None:
        """Of a stopped run. Sends go on after a retraction, because decode is counting on them."""
        for flight in self.in_flight.values():
            kind = flight.copy.kind
            unwanted = kind in ("load", "fetch", "receive") or (kind == "send" and run.request.finished)
            if flight.run is run and unwanted:
                self.cancel_flight(flight)

    def cancel_flight(self, flight: Flight) -> None:
        if not flight.cancelled:
            flight.cancelled = True
            self.cancelled.append(flight.copy.id)

    def finish(self, done: CopyDone) -> Flight:
        """Lets go of the far end. The run is the caller's to move on."""
        flight = self.in_flight.pop(done.id)
        copy, run, lease = flight.copy, flight.run, flight.host_lease
        run.copies -= 1
        if not flight.cancelled:
            self.ended.append(done)
        if lease is not None:
            assert self._host is not None
            if copy.kind == "backup" and done.error is None:
                self._host.pool.drafted.update(lease.pages[copy.first_page : copy.drafted])
                self._host.publish(lease, run.request.inputs, len(lease.pages) * self._host.page_size, in_use=False)
            self._host.release(lease)
        if copy.kind in ("load", "fetch") and done.pages and done.error is None:
            self.observe(copy.kind, done.pages * self._ledger.page_size, done.seconds)
        return flight

    def take_in(self, flight: Flight, done: CopyDone) -> None:
        """Moves a run past what a copy brought."""
        copy, run, lease = flight.copy, flight.run, flight.run.lease
        depth, tokens = copy.first_page + done.pages, done.pages * self._ledger.page_size
        run.scheduled = run.computed = run.computed + tokens
        run.cached = max(run.cached, done.cached_tokens) if copy.kind == "receive" else run.computed
        run.from_host += tokens * (copy.kind == "load")
        run.from_storage += tokens * (copy.kind == "fetch")
        drafted = copy.drafted if copy.kind == "load" else done.drafted
        self._ledger.pool.drafted.update(lease.pages[copy.first_page : min(drafted, depth)])
        for group in copy.units:
            lease.holds[group].arrive(copy.first_page, depth, copy.first_page + len(copy.pages))

    def observe(self, what: str, tokens: int, seconds: float) -> None:
        earlier = self._seconds_per_token.get(what, seconds / tokens)
        self._seconds_per_token[what] = earlier + LEARNING_RATE * (seconds / tokens - earlier)

    def _beats_computing(self, kind: CopyKind) -> bool:
        rates = self._seconds_per_token
        if kind not in rates or "prefill" not in rates or rates[kind] <= rates["prefill"]:
            return True
        rates[kind] *= 1 - LEARNING_RATE  # Or one slow load would be the last.
        return False

    def _load_from_host(self, run: Run, first: int, most: int) -> bool:
        host, request = self._host, run.request
        assert host is not None
        prefix = host.tree.resumable(host.match(request.inputs, most * host.page_size))
        if prefix.depth <= first or host.price(prefix, 0) > host.available:
            return False
        lease, host_units = host.admit(request.id, prefix, 0), {}
        for group, hold in lease.holds.items():  # Nothing is committed there, so any cached unit can be pinned.
            hold.pin_hit(lease.node, first)
            host_units[group] = hold.ids()
        drafted = host.drafted_pages(lease, first)
        return self._start_inward(
            "load", run, prefix.depth, lease, host_pages=lease.pages[first:], host_units=host_units, drafted=drafted
        )

    def _back_up(self, run: Run, host: Ledger, depth: int, units: Units) -> None:
        request = run.request
        prefix = host.match(request.inputs, depth * host.page_size)
        commit = depth - prefix.depth
        if host.price(prefix, commit) > host.available or not all(group.available for group in host.groups.values()):
            return
        lease, host_units = host.admit(request.id, prefix, commit), {}
        for group, hold in lease.holds.items():
            keeps = run.lease.holds[group].keeps
            lacking = sorted(units[group].keys() - hold.group.on_path(lease.node), key=lambda at: (keeps(at), at))
            slots = {at: hold.reserve(at, kept=keeps(at)) for at in reversed(lacking)}
            host_units[group] = {at: slot for at, slot in slots.items() if slot is not None}
        if not commit and not any(host_units.values()):
            host.release(lease)  # It is all there, and now counts as recently used.
            return
        host.grow_pages(lease, depth)
        units = {group: {at: units[group][at] for at in slots} for group, slots in host_units.items()}
        pages = lease.pages[prefix.depth :]
        self._start("backup", run, prefix.depth, depth, lease, units=units, host_pages=pages, host_units=host_units)

    def _has_room_to_store(self) -> bool:
        stores = [flight.copy for flight in self.in_flight.values() if flight.copy.kind == "store"]
        held = [(len(stores), self._slots), (sum(len(copy.pages) for copy in stores), self._ledger.pool.capacity)]
        for key, group in self._ledger.groups.items():  # Each run holds about one more than it saves.
            held.append((sum(len(copy.units[key]) + 1 for copy in stores), group.pool.capacity))
        return all(count <= STORE_SHARE * capacity for count, capacity in held)

    def _start_inward(self, kind: CopyKind, run: Run, end: int, host_lease: Lease | None = None, **fields: Any) -> bool:
        """Only a fetch may be left undone, for lack of room."""
        first, units = run.computed // self._ledger.page_size, Units()
        for group, hold in run.lease.holds.items() if first < end else ():
            if (targets := hold.targets(first, end, may_stop_short=kind == "fetch")) is None:
                for earlier in units:
                    run.lease.holds[earlier].arrive(first, first, end)
                return False
            units[group] = targets
        covered = self._ledger.grow_pages(run.lease, end)
        assert covered, "admission commits the whole prompt"
        self._start(kind, run, first, end, host_lease, units=units, **fields)
        return True

    def _start(
        self, kind: CopyKind, run: Run, first: int, end: int, host_lease: Lease | None = None, **fields: Any
    ) -> None:
        request, lease = run.request, run.lease
        if kind in ("backup", "store", "send"):
            fields["drafted"] = min(self._ledger.drafted_pages(lease, first), end)
        pages = lease.pages[first:end]
        copy = Copy(
            id=next(self._ids),
            kind=kind,
            sequence=request.id,
            first_page=first,
            pages=pages,
            **fields,
        )
        self.in_flight[copy.id] = Flight(copy, run, host_lease)
        self.unstarted.append(copy)
        run.copies += 1
