"""Work on a worker's memory and weights. It is done between steps, with no step or copy in flight."""

from typing import Protocol

import msgspec


class Reshape(msgspec.Struct, tag=True):
    """Moves pages and states out of the pools' tails, then gives the pools these sizes. Only growing may fail.

    A slot whose live state moves must follow it. Page tables are sent again.
    """

    kv_pages: int
    state_slots: int
    page_moves: dict[int, int]
    state_moves: dict[int, int]


class LoadWeights(msgspec.Struct, tag=True):
    folder: str


Job = Reshape | LoadWeights


class Outcome(msgspec.Struct):
    """Sizes are measured, and None where they could not be."""

    refusal: str | None = None
    resident_bytes: int | None = None
    released_bytes: int | None = None


class Maintainer(Protocol):
    def maintain(self, job: Job) -> Outcome: ...
