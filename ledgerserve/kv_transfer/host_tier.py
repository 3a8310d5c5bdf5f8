"""The host tier's memory, and how much of it a rank may take. Which records it holds is the scheduler's business."""

from collections.abc import Sequence
from fractions import Fraction

import msgspec

from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.records import Pool
from ledgerserve.protocol.copies import Copy, CopyDone
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import PoolSizes

DEFAULT_RATIO = 2
GIB = 2**30


class Claim(msgspec.Struct, frozen=True):
    """What a rank tells all the others before any of them allocates."""

    machine: str
    available_bytes: int
    pool_bytes: int  # Pages, with the draft's KV, and states.
    dedicated: bool  # Otherwise the pools will come out of `available_bytes` too, as they fill.
    models: int = 1  # Of the server. Each has such ranks, and their pools share one budget.
    earlier_models: int = 0  # Those that have their tiers already.


def host_bytes(config: Config, claim: Claim, everyone: Sequence[Claim]) -> int:
    """A rank's share. It may be 0."""
    neighbours = [other for other in everyone if other.machine == claim.machine]
    promised = sum(other.pool_bytes for other in neighbours if not other.dedicated)
    available = max(min(other.available_bytes for other in neighbours) - promised, 0)
    # A pinned tier takes its memory at once, so `available` is already without it. Any other takes it as it fills.
    taken = claim.earlier_models if claim.dedicated else 0
    if not config.hicache_size and config.hicache_ratio is None:
        return min(DEFAULT_RATIO * claim.pool_bytes, available // (2 * claim.models - taken) // len(neighbours))
    models = claim.models - taken
    if (asked := models * sum(_asked_bytes(config, other) for other in neighbours)) > available:
        flag = "--hicache-size" if config.hicache_size else "--hicache-ratio"
        ranks = f"{models * len(neighbours)} ranks" + f" of {models} models" * (models > 1)
        raise ConfigError(
            f"{flag} asks for {asked / GIB:.1f} GiB over the {ranks} on {claim.machine}, but only "
            f"{available / GIB:.1f} GiB are available there. Lower it, or leave it out."
        )
    return _asked_bytes(config, claim)


def host_ratio(config: Config, group: Sequence[Claim], everyone: Sequence[Claim]) -> Fraction:
    """The host tier over the device's pools. A group has one ledger, so its poorest rank decides."""
    return min(Fraction(host_bytes(config, claim, everyone), claim.pool_bytes) for claim in group)


def _asked_bytes(config: Config, claim: Claim) -> int:
    return round(config.hicache_ratio * claim.pool_bytes if config.hicache_ratio else config.hicache_size * 1e9)


class HostTier:
    def __init__(self, pools: Sequence[Pool], sizes: PoolSizes) -> None:
        self._pools = pools
        try:
            self._records = [pool.reserve(count) for pool, count in zip(pools, sizes, strict=True)]
        except MemoryError as error:
            size = sum(count * pool.width for pool, count in zip(pools, sizes, strict=True)) / GIB
            raise ConfigError(
                f"The system refused {size:.1f} GiB for the host tier. Give a lower --hicache-size, or check `ulimit`."
            ) from error

    async def backup(self, copy: Copy) -> CopyDone:
        for group, rows in copy.ids(on_host=True).items():
            await self._pools[group].gather(copy.ids()[group], self._records[group], rows)
        return self._done(copy)

    async def load(self, copy: Copy) -> CopyDone:
        for group, rows in copy.ids(on_host=True).items():
            await self._pools[group].scatter(copy.ids()[group], self._records[group], rows)
        return self._done(copy)

    def _done(self, copy: Copy) -> CopyDone:
        moved = sum(len(ids) * self._pools[group].width for group, ids in copy.ids().items())
        return CopyDone(id=copy.id, kind=copy.kind, pages=len(copy.pages), moved_bytes=moved)
