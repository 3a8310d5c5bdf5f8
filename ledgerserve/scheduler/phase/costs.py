"""What some work takes in a layout, and what a flip takes. Both are measured at start, and follow what is seen."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.scheduler.pacing import StepCost

# In steps. A forecast multiplies a step's cost by thousands, so a few slow ones must not move it.
_FIRST_WEIGHT, _MOST_WEIGHT = 30, 300


class Work(NamedTuple):
    prompts: Sequence[tuple[int, int]] = ()  # A start and a count for each.
    chunks: float = 0.0  # The steps that those need,
    chunks_in_a_row: float = 0.0  # and of how many such they are a part. A pipeline takes some to fill.
    streams: int = 0
    context: int = 0  # Of all streams together.
    rounds: float = 0.0  # Tokens for each stream.


@dataclass
class LayoutCost:
    step: StepCost  # Through all stages.
    stages: int = 1
    overlap: float = 1.0  # The stages that work at once when it is full. A slow stage or link lowers it.
    _scales: list[float] = field(default_factory=lambda: [1.0, 1.0])  # For steps without prompts, and with.
    _weights: list[int] = field(default_factory=lambda: [_FIRST_WEIGHT] * 2)

    def seconds(self, work: Work) -> float:
        cost, in_a_round = self.step, self._steps_in_a_round(work)
        a_round = work.streams * cost.per_token + work.context * (cost.per_context_token + cost.per_pair)
        rows = sum(cost.of_row(*prompt) for prompt in work.prompts) + work.rounds * a_round
        busy_s = max(work.rounds * in_a_round, work.chunks) * cost.per_step + rows
        filled = self.overlap * work.chunks_in_a_row / max(work.chunks_in_a_row + self.stages - 1, 1)
        return self._scales[bool(work.prompts)] * busy_s / min(max(filled, in_a_round, 1), self.overlap)

    def observe(self, work: Work, seconds: float) -> None:
        """A step's, by the clock since the one before. Accepted proposals count as rounds, so speculation shows."""
        if expected_s := self.seconds(work):
            kind = bool(work.prompts)
            self._weights[kind] = min(self._weights[kind] + 1, _MOST_WEIGHT)
            self._scales[kind] *= 1 + (min(seconds / expected_s, self.stages + 1) - 1) / self._weights[kind]

    def _steps_in_a_round(self, work: Work) -> int:
        return work.streams and -(-work.streams // -(-work.streams // self.stages))


@dataclass
class FlipCost:
    """One way."""

    weight_bytes: int
    unit_bytes: PoolSizes
    per_byte: float = 0.0

    def seconds(self, in_use: PoolSizes) -> float:
        return self.per_byte * self._bytes(in_use)

    def observe(self, in_use: PoolSizes, seconds: float) -> None:
        seen = seconds / self._bytes(in_use)
        self.per_byte = (self.per_byte + seen) / 2 if self.per_byte else seen

    def _bytes(self, in_use: PoolSizes) -> int:
        return self.weight_bytes + in_use.times(self.unit_bytes)
