"""Work on a worker's memory and weights. It is done between steps."""

from collections.abc import Sequence
from typing import Literal, Protocol

import msgspec

from ledgerserve.protocol.groups import Moves, PoolSizes
from ledgerserve.protocol.phase import Layout
from ledgerserve.protocol.updates import Tally, TrainerJob, joined_tallies

Part = Literal["weights", "kv_cache"]  # The second is every pool: KV, windows, the draft's KV and states.
PARTS: frozenset[Part] = frozenset(("weights", "kv_cache"))


class Measure(msgspec.Struct, tag=True):
    """Changes nothing."""


class Reshape(msgspec.Struct, tag=True):
    """Moves pages and states out of the pools' tails, then gives the pools these sizes. Only growing may fail.

    Copies in flight, and a slot whose live state moves, must follow. Page tables are sent again.
    """

    sizes: PoolSizes
    moves: Moves = {}


class Flip(msgspec.Struct, tag=True):
    """Moves the weights, and these pages and states of each group, to the other layout. All keep their ids."""

    to: Layout
    in_use: dict[int, list[int]] = {}


class Release(msgspec.Struct, tag=True):
    """Gives these parts' memory back. No step may run until all have been restored."""

    parts: frozenset[Part]
    keep: bool = False  # Weights that could not be read again are copied aside first.


class Restore(msgspec.Struct, tag=True):
    """Reads the weights again, and gives the pools their sizes, with anything in them."""

    parts: frozenset[Part]
    may_lose: bool = False  # Files that are gone are no refusal: the tally then has their tensors as lost.


class CheckWeights(msgspec.Struct, tag=True):
    """Reads a checkpoint through, and refuses one that could not take the place of the weights."""

    folder: str


class LoadWeights(msgspec.Struct, tag=True):
    """Writes over the weights. If they are released, it only says where `Restore` will find them."""

    folder: str
    cache_kept: bool = False


class RevertWeights(msgspec.Struct, tag=True):
    """Goes back to the weights that were in place before `LoadWeights`. Those that cannot be read are lost."""


class Profile(msgspec.Struct, tag=True):
    """Writes any trace that is being recorded, and then records so many steps."""

    steps: int
    skipped_steps: int = 0
    stem: str = ""  # Of each rank's file.
    cpu: bool = True
    gpu: bool = True
    with_stack: bool = False
    record_shapes: bool = False


class CommitWeights(msgspec.Struct, tag=True):
    """Ends an update by tensors. Those that have not come keep their values."""

    cache_kept: bool = False


class ForgetWeights(msgspec.Struct, tag=True):
    """Counts every tensor as lost."""


class ExportWeights(msgspec.Struct, tag=True):
    """Each rank writes its weights to a file of its own there."""

    folder: str


class ImportWeights(msgspec.Struct, tag=True):
    """Takes what another replica has exported. After a refusal, every tensor is lost."""

    folder: str


LoadingJob = Restore | LoadWeights | RevertWeights | CommitWeights | ImportWeights
JobInAnyLayout = Measure | Profile | Reshape | CheckWeights | Flip  # The others need TP.
# The others need all copies to have ended.
JobBesideCopies = JobInAnyLayout | ExportWeights | TrainerJob
Job = JobBesideCopies | LoadingJob | Release | ForgetWeights


class Footprint(msgspec.Struct, frozen=True):
    """The most memory that one rank takes: its weights, its fixed buffers, and so much for each page and state."""

    weight_bytes: int
    fixed_bytes: int
    unit_bytes: PoolSizes

    def total_bytes(self, sizes: PoolSizes) -> int:
        return self.weight_bytes + self.fixed_bytes + sizes.times(self.unit_bytes)


class Spare(msgspec.Struct, frozen=True):
    """What one rank could take beyond its resident bytes, and leave --min-free-memory. Negative if it must give."""

    footprint: Footprint
    resident_bytes: int
    spare_bytes: int


class Outcome(msgspec.Struct):
    """Sizes are those of weights and pools. They are measured, and None where they could not be."""

    refusal: str | None = None
    resident_bytes: int | None = None  # On the fullest rank.
    released_bytes: int | None = None  # By all ranks together.
    footprints: frozenset[Footprint] = frozenset()
    tally: Tally = Tally()
    spare: frozenset[Spare] = frozenset()  # With --min-free-memory.
    seconds: float = 0.0  # Of a flip.


def joined(outcomes: Sequence[Outcome]) -> Outcome:
    """What several ranks did, as one outcome."""
    resident = [outcome.resident_bytes for outcome in outcomes if outcome.resident_bytes is not None]
    released = [outcome.released_bytes for outcome in outcomes if outcome.released_bytes is not None]
    return Outcome(
        next((outcome.refusal for outcome in outcomes if outcome.refusal), None),
        max(resident) if len(resident) == len(outcomes) else None,
        sum(released) if len(released) == len(outcomes) else None,
        frozenset(footprint for outcome in outcomes for footprint in outcome.footprints),
        joined_tallies([outcome.tally for outcome in outcomes]),
        frozenset(spare for outcome in outcomes for spare in outcome.spare),
        max((outcome.seconds for outcome in outcomes), default=0.0),
    )


class Maintainer(Protocol):
    def maintain(self, job: Job) -> Outcome: ...
