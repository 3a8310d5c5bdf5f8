"""The phase flip: the same ranks run a model in either of two layouts."""

from typing import Literal

import msgspec

Layout = Literal["tp", "pp"]


def other_than(layout: Layout) -> Layout:
    return "pp" if layout == "tp" else "tp"


class PhaseStats(msgspec.Struct, frozen=True, gc=False):
    """Counts are since the start."""

    layout: Layout = "tp"
    flipping: bool = False
    flips: int = 0
    refusals: int = 0
    seconds: float = 0.0
    last_seconds: float | None = None
    threshold_tokens: int | None = None  # The admitted prompt tokens that pay for a round trip, if any would.
