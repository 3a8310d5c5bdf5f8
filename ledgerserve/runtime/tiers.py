"""Gives a rank the copies that its flags ask for: the host tier, the disk tier, and its side of KV transfers."""

import logging
import math
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from ledgerserve.config.fast_paths import fallback_warning
from ledgerserve.config.settings import Config
from ledgerserve.config.topology import Gather, RankInfo
from ledgerserve.kv_transfer.disaggregation.backend import TransferBackend
from ledgerserve.kv_transfer.disaggregation.nixl_backend import open_backend
from ledgerserve.kv_transfer.disaggregation.prefill import PrefillSide
from ledgerserve.kv_transfer.disaggregation.receiver import Receiver, Team
from ledgerserve.kv_transfer.disk_tier import DiskTier
from ledgerserve.kv_transfer.host_tier import Claim, HostTier, host_ratio
from ledgerserve.kv_transfer.identity import KvIdentity
from ledgerserve.kv_transfer.records import Identity, KvLayout
from ledgerserve.kv_transfer.storage_key_v1 import fallback_warnings
from ledgerserve.model_executor.copies.copier import PoolCopier
from ledgerserve.model_executor.copies.layout import kv_layout
from ledgerserve.model_executor.copies.probe import probe
from ledgerserve.model_executor.distributed.start import LoadedRank
from ledgerserve.model_executor.host_memory import available_bytes
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.messages import BlockReason, Command, Unblocker

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_HOST_RECORDS = 2**31 - 1


class _Member(msgspec.Struct):
    dp_rank: int
    layout: KvLayout
    first_ticket: int


class RankTiers:
    """One rank's `Copier`. All ranks of a server make theirs at once.

    `host` is this node's address, as the other nodes know it. `post` reaches the rank's mailbox from any thread.
    """

    def __init__(
        self,
        config: Config,
        rank: LoadedRank,
        folder: Path,
        rank_info: RankInfo,
        host: str,
        gather: Gather,
        post: Callable[[Command], None],
        models: int = 1,
        earlier_models: int = 0,
    ) -> None:
        self.host: PoolSizes | None = None
        self.warnings: list[str] = []
        self.unblockers: dict[BlockReason, Unblocker] = {}
        spec, worker, backend, group_worker = rank.spec, rank.worker, rank.worker.backend, rank.group_worker
        report = group_worker.end_copy if group_worker else post
        self._shard = group_worker.shard if group_worker else None
        self._config, self._spec, self._worker = config, spec, worker
        self._layout = kv_layout(spec, backend, worker.beside_kv())
        self._copier = copier = PoolCopier(backend, lambda: [pool for pool, _ in worker.beside_kv().values()], report)
        self.start, self.cancel, self.resizing, self.close = copier.start, copier.cancel, copier.resizing, copier.close
        pool_bytes = rank.info.pools.times(PoolSizes(*(pool.width for pool in copier.pools)))
        machine, dedicated = socket.gethostname(), backend.dedicated_memory
        claim = Claim(machine, available_bytes(), pool_bytes, dedicated, models, earlier_models)
        claims = gather(claim, Claim, once=True)
        everyone = gather(_Member(rank_info.dp_rank, self._layout, secrets.randbits(62)), _Member)
        group = [member for member in everyone if member.dp_rank == rank_info.dp_rank]
        if config.enable_hierarchical_cache:
            own_claims = [claims[one.rank] for one in config.topology.group(rank_info.dp_rank)]
            self._open_host_tier(own_claims, claims, rank.info.pools)
        self._disk = None
        if config.hicache_storage_backend:
            self._disk = DiskTier(config, backend.name, copier.pools, self._layout, spec.window)
            self.warnings += self._disk.warnings
            self.warnings += fallback_warnings(config, spec, folder) if self._disk.has_old_entries else []
            copier.handlers |= {"store": self._disk.store, "fetch": self._disk.fetch}
        self._prefill: PrefillSide | None = None
        self._receiver: Receiver | None = None
        transfers = open_backend(config, copier.pools) if config.disaggregation_mode != "null" else TransferBackend()
        taken, failed = transfers.fast_paths()
        rank.info.fast_paths += taken
        rank.info.failed_fast_paths.update(failed.items())
        self.warnings += [fallback_warning(*failure) for failure in failed.items()]
        if config.disaggregation_mode == "prefill":
            self._prefill = side = PrefillSide(config, copier.pools, transfers, copier.loop, rank_info, host, post)
            copier.handlers["send"] = side.sender.send
            self.unblockers = {"peer": side.rooms} if side.rooms else {}
        elif config.disaggregation_mode == "decode":
            own = sum(member.dp_rank == rank_info.dp_rank for member in everyone[: rank_info.rank])
            team = Team(tuple(member.layout for member in group), own, group[0].first_ticket)
            self._receiver = Receiver(config, copier.pools, transfers, team, self._stop_offloading)
            copier.handlers["receive"] = self._receiver.receive
        self._identity = None
        if config.names_kv:
            self._identity = KvIdentity(config, spec, worker.info, self._layout, folder, worker.draft_folder)
            self.after_load(can_run=True)
            self._announce(self._identity.for_peer)

    def weights_changed(self, folder: Path | None, *, cache_kept: bool) -> None:
        """With no copy in flight, as for the two below."""
        if self._identity:
            self._identity.weights_changed(folder, cache_kept=cache_kept)
            self._identity_changed(self._identity)

    def tensors_changed(self, digests: dict[str, str], *, whole: bool, cache_kept: bool) -> None:
        if self._identity:
            ranks = self._from_replica((digests, whole), tuple[dict[str, str], bool])
            joint = {name: digest for own, _ in ranks for name, digest in own.items()}
            self._identity.tensors_changed(joint, whole=all(whole for _, whole in ranks), cache_kept=cache_kept)
            self._identity_changed(self._identity)

    @property
    def lineage(self) -> dict[str, str]:
        return self._identity.lineage if self._identity else {}

    @lineage.setter
    def lineage(self, lineage: dict[str, str]) -> None:
        if self._identity:
            self._identity.lineage = lineage
            self._identity_changed(self._identity)

    def after_load(self, *, can_run: bool) -> None:
        """The probe is a pass of the whole replica, so it waits until every rank has all its weights and pools."""
        if not (identity := self._identity):
            return
        if all(self._from_replica(can_run and identity.needs_probe, bool)):
            identity.take_probe(self._probe)
        if self._disk:
            self._disk.roots = identity.roots(self._disk.old_installs)
        if side := self._prefill.sender if self._prefill else self._receiver:
            side.numerics = identity.numerics

    def _identity_changed(self, identity: KvIdentity) -> None:
        if self._disk:
            self._disk.read_only = False
        self._announce(identity.for_peer)

    def _announce(self, identity: Identity) -> None:
        if self._prefill:
            self._prefill.announce(identity, self._layout)
        elif self._receiver:
            self._receiver.identity = identity

    def _probe(self) -> dict[str, str]:
        run = self._shard.run if self._shard else self._worker.run_model
        parts = self._from_replica(probe(self._config, self._spec, self._worker.backend, run), dict[str, str])
        return {name: digest for part in parts for name, digest in part.items()}

    def _from_replica(self, value: T, kind: type[T]) -> list[T]:
        return self._shard.gather(value, kind) if self._shard else [value]

    def _stop_offloading(self) -> None:
        """KV with other bits is about to enter the pool, and the disk's keys would pass it off as ours."""
        if self._disk and self._config.stores_to_storage and not self._disk.read_only:
            self._disk.read_only = True
            logger.warning(
                "Offloading has stopped: a prefill server computes KV with other bits. Give both sides the same TP "
                "and EP sizes and kind of processor, let weight updates flush the cache, and restart this server."
            )

    def _open_host_tier(self, group: list[Claim], everyone: list[Claim], device: PoolSizes) -> None:
        ratio, copier = host_ratio(self._config, group, everyone), self._copier
        sizes = PoolSizes(*(min(math.floor(ratio * count), MAX_HOST_RECORDS) for count in device))
        if any(count and not size for count, size in zip(device, sizes, strict=True)):
            share = int(ratio * group[0].pool_bytes)
            self.warnings.append(
                f"Running without the host tier: a rank's share of memory, {share} bytes, holds no prefix. "
                "Free some memory, or give a larger --hicache-size."
            )
            return
        tier = HostTier(copier.pools, sizes)
        copier.handlers |= {"backup": tier.backup, "load": tier.load}
        self.host = sizes
