"""A checked adapter, in the one form that workers get it in."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field

import msgspec

from ledgerserve.architectures.lora.modules import target_of
from ledgerserve.protocol.errors import ConfigError


class Factors(msgspec.Struct, array_like=True, frozen=True):
    """A module's weight gains scale * b @ a. Both hold float32 up to 1 in size, which suits any 16-bit type."""

    rank: int
    scale: float
    a: memoryview  # [rank, inputs]
    b: memoryview  # [outputs, rank]


@dataclass(frozen=True)
class CheckedAdapter:
    data: bytes = field(repr=False)  # All that decides its results. It no longer needs its folder.
    digest: bytes  # Of `data`. The keys of cached KV hold it.
    rank: int  # The largest of any module.
    targets: frozenset[str]  # As --lora-target-modules names them.
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, modules: dict[str, Factors], warnings: Collection[str] = ()) -> "CheckedAdapter":
        data, rank = msgspec.msgpack.encode(modules, order="sorted"), max(one.rank for one in modules.values())
        return cls(data, hashlib.sha256(data).digest(), rank, frozenset(map(target_of, modules)), tuple(warnings))

    def check_fits(self, max_rank: int, targets: Collection[str]) -> None:
        """`targets` are from `chosen_targets`."""
        if self.rank > max_rank:
            raise ConfigError(
                f"The adapter has the rank {self.rank}, and --max-lora-rank is {max_rank}. Start with a higher one."
            )
        if others := sorted(self.targets.difference(targets)):
            raise ConfigError(
                f"The adapter changes {', '.join(others)}, which --lora-target-modules leaves out. Start with those "
                "too, or with all."
            )


def unpack_factors(data: bytes, digest: bytes) -> dict[str, Factors]:
    """By module, from `CheckedAdapter.data`."""
    if hashlib.sha256(data).digest() != digest:
        raise ConfigError("its content has changed")
    return msgspec.msgpack.decode(data, type=dict[str, Factors])
