"""Gives a rank the copies that its flags ask for: the host tier, the disk tier, and its side of hand-offs."""

import logging
import math
import secrets
import socket
from collections.abc import Callable
from pathlib import Path

import msgspec

from ledgerserve.model_executor.copies.copier import PoolCopier
from ledgerserve.model_executor.copies.disk_tier import DiskTier
from ledgerserve.model_executor.copies.host_tier import Claim, HostTier, host_ratio
from ledgerserve.model_executor.copies.identity import (
    WEIGHTS,
    identify,
    numerics_digest,
    share_of,
    storage_root,
    weights_digest,
)
from ledgerserve.model_executor.host_memory import available_bytes
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.config import Config
from ledgerserve.protocol.copies import CopyDone
from ledgerserve.protocol.layout import Gather, Place
from ledgerserve.protocol.model_spec import ModelSpec
from ledgerserve.runtime.handoff_sides import DecodeSide, PrefillSide
from ledgerserve.scheduler.loop import Mailbox
from ledgerserve.transport.receiver import Team
from ledgerserve.transport.records import Share

logger = logging.getLogger(__name__)

MAX_HOST_RECORDS = 2**31 - 1


class _Member(msgspec.Struct):
    dp_rank: int
    claim: Claim
    share: Share
    first_ticket: int


class RankTiers:
    """One rank's `Copier`. All ranks of a server make theirs at once. `report` is called on another thread.

    `host` is this node's address, as the other nodes know it.
    """

    def __init__(
        self,
        config: Config,
        worker: Worker,
        spec: ModelSpec,
        folder: Path,
        place: Place,
        host: str,
        kv_pages: int,
        state_slots: int,
        gather: Gather,
        report: Callable[[CopyDone], None],
    ) -> None:
        self.host_pages = self.host_states = 0
        self.warnings: list[str] = []
        backend = worker.backend
        self._config, self._numerics = config, numerics_digest(backend.numerics, spec.shard)
        self._share = share_of(spec, backend.kv_pools(), worker.lane_pools(), backend.state_pools())
        self._copier = copier = PoolCopier(backend, lambda: [pool for pool, _ in worker.lane_pools()], report)
        self.start, self.cancel, self.close = copier.start, copier.cancel, copier.close
        pool_bytes = kv_pages * copier.pages.width + state_slots * copier.states.width
        claim = Claim(socket.gethostname(), available_bytes(), pool_bytes, backend.dedicated_memory)
        everyone = gather(_Member(place.dp_rank, claim, self._share, secrets.randbits(62)), _Member)
        group = [member for member in everyone if member.dp_rank == place.dp_rank]
        if config.enable_hierarchical_cache:
            self._open_host_tier([m.claim for m in group], [m.claim for m in everyone], kv_pages, state_slots)
        self._disk = DiskTier(config, copier.pages, copier.states) if config.hicache_storage_backend else None
        if self._disk:
            copier.handlers |= {"store": self._disk.store, "fetch": self._disk.fetch}
        self._side: PrefillSide | DecodeSide | None = None
        if config.disaggregation_mode == "prefill":
            self._side = PrefillSide(config, copier, place, host, self._share)
        elif config.disaggregation_mode == "decode":
            rank = sum(member.dp_rank == place.dp_rank for member in everyone[: place.rank])
            team = Team(tuple(m.share for m in group), rank, group[0].first_ticket)
            self._side = DecodeSide(config, copier, team, self._stop_offloading)
        if self._disk or self._side:
            self._identity = identify(config, spec, worker.info, folder, worker.draft_folder)
            self._announce(private=False)

    def mailbox(self, inner: Mailbox, wake: Callable[[], None]) -> Mailbox:
        """For the rank that has the scheduler. `wake` makes `inner.drain` return, from any thread."""
        return self._side.waiting_room(inner, wake) if isinstance(self._side, PrefillSide) else inner

    def weights_changed(self, folder: Path | None, *, cache_kept: bool) -> None:
        """With no copy in flight. None is dummy weights. A kept cache mixes old KV with new, so it is not shared."""
        if self._disk or self._side:
            self._identity = self._identity | {WEIGHTS: weights_digest(self._config, folder)}
            self._announce(private=cache_kept)

    def _announce(self, *, private: bool) -> None:
        numerics = secrets.token_hex() if private else self._numerics
        if self._disk:
            self._disk.root, self._disk.read_only = storage_root(self._identity, numerics, self._share), False
        if self._side:
            self._side.announce(self._identity, numerics)

    def _stop_offloading(self) -> None:
        """KV with other bits is about to enter the pool, and the disk's keys would pass it off as ours."""
        if self._disk and self._config.stores_to_storage and not self._disk.read_only:
            self._disk.read_only = True
            logger.warning(
                "Offloading has stopped: a prefill server computes KV with other bits. Give both sides the same TP "
                "size, kind of processor and torch, let weight updates flush the cache, and restart this server."
            )

    def _open_host_tier(self, group: list[Claim], everyone: list[Claim], kv_pages: int, state_slots: int) -> None:
        ratio, copier = host_ratio(self._config, group, everyone), self._copier
        pages, states = (min(math.floor(ratio * count), MAX_HOST_RECORDS) for count in (kv_pages, state_slots))
        if not pages or (state_slots and not states):
            share = int(ratio * group[0].pool_bytes)
            self.warnings.append(
                f"Running without the host tier: a rank's share of memory, {share} bytes, holds no prefix. "
                "Free some memory, or give a larger --hicache-size."
            )
            return
        tier = HostTier(copier.pages, copier.states, pages, states)
        copier.handlers |= {"backup": tier.backup, "load": tier.load}
        self.host_pages, self.host_states = pages, states
