"""Copies between the device's pools and somewhere else. They run beside the steps, and differ only in the transport.

The scheduler holds both ends from before a copy starts until its one `CopyDone`, which speaks for all ranks.
"""

from typing import Literal, Protocol

import msgspec

from ledgerserve.protocol.groups import FULL, Moves
from ledgerserve.protocol.inputs import Inputs

# Out and back in: the host tier, the disk, and the other side of a prefill/decode pair.
CopyKind = Literal["backup", "load", "store", "fetch", "send", "receive"]
Units = dict[int, dict[int, int]]  # By group, then by depth: window pages, or state slots.
TIER_TIMEOUT_S = 60.0  # For the first four. The others have --disaggregation-timeout.


class KvTransfer(msgspec.Struct, frozen=True, kw_only=True):
    """Ties a sequence on a decode server to its twin on a prefill server."""

    room: int
    host: str = ""
    port: int = 0
    prefill_rank: int | None = None
    asked: bool = False  # On the prefill side: decode has committed its memory, and wants these pages.
    first_page: int = 0
    end_page: int = 0


class Copy(msgspec.Struct, kw_only=True):
    """A depth counts pages from the start of the sequence. A window page or a state has the depth at which it ends."""

    id: int
    kind: CopyKind
    sequence: int
    first_page: int  # The depth at which `pages` begin.
    pages: list[int]  # May be empty.
    # Inwards, what it takes to go on from the copy's end. A fetch that stops n pages short fills each with what belongs
    # n pages earlier, where that is needed.
    units: Units = {}
    drafted: int = 0  # Outwards: the depth up to which a standalone draft's KV is there.
    host_pages: list[int] = []  # For backup and load: the other ends of `pages` and `units`.
    host_units: Units = {}
    inputs: Inputs = Inputs(())  # For store, fetch and receive: from the start of the sequence to the copy's end.
    kv_transfer: KvTransfer | None = None
    last: bool = False  # The send that completes a KV transfer.
    cached_tokens: int = 0  # What the sender found in its own cache.

    def ids(self, *, on_host: bool = False) -> dict[int, list[int]]:
        """One end of all that it moves, by group and in the order of depth."""
        pages, units = (self.host_pages, self.host_units) if on_host else (self.pages, self.units)
        return {FULL: pages} | {group: [ids[depth] for depth in sorted(ids)] for group, ids in units.items()}

    def follow(self, moves: Moves) -> "Copy":
        """The same copy after a resize."""
        units = {
            group: {depth: moves[group].get(id, id) for depth, id in ids.items()} for group, ids in self.units.items()
        }
        return msgspec.structs.replace(self, pages=[moves[FULL].get(page, page) for page in self.pages], units=units)


class CopyDone(msgspec.Struct, tag=True, kw_only=True):
    """After an error, nothing that the copy was to write can be trusted."""

    id: int
    kind: CopyKind
    pages: int = 0  # How many were moved. Only a fetch may stop short; a miss moves none, and leaves the state alone.
    drafted: int = 0  # For fetch and receive: the `Copy.drafted` of what came in.
    cached_tokens: int = 0  # For receive.
    moved_bytes: int = 0
    seconds: float = 0.0
    error: str | None = None
    in_bootstrap: bool = False  # The error came before the two sides had agreed on a transfer.


class Copier(Protocol):
    """Each copy's `CopyDone` reaches the scheduler's mailbox, within a deadline."""

    def start(self, copy: Copy) -> None:
        """It sees the pools as the steps launched so far leave them."""

    def cancel(self, id: int) -> None:
        """Asks a copy to end soon. It may have ended already."""
