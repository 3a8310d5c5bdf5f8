"""Several cards on one link: what their two layouts and a flip would cost, worked out from what one card takes."""

from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

from ledgerserve.config.settings import Config
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.maintenance import Flip, Maintainer
from ledgerserve.scheduler.pacing import StepCost
from ledgerserve.scheduler.phase.costs import FlipCost
from ledgerserve.scheduler.phase.start import settle_in_tp
from ledgerserve.scheduler.phase.state import Phase
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.executor import Clock, Link, Pipeline, TimedExecutor


class Layouts(NamedTuple):
    tp: StepCost
    pp: Pipeline
    flip: FlipCost

    def phase(self, config: Config, scheduler: Scheduler, maintainer: Maintainer) -> Phase:
        """Its costs are measured as at a start, on devices like these."""
        clock, flip, most = Clock(), replace(self.flip, per_byte=0.0), scheduler.max_tokens
        devices = TimedExecutor(clock, self.tp, self.pp, self.flip)
        devices.maintain(Flip("pp"))
        policy = settle_in_tp(config, devices, devices, lambda: clock.now_s, flip, most, scheduler.chunk_tokens)
        return Phase(scheduler, maintainer, len(self.pp.parts), flip, policy)


@dataclass(frozen=True)
class Cards:
    speeds: tuple[float, ...]  # Each as a multiple of the card that the step cost is for.
    shares: tuple[float, ...]  # Of the model, in either layout.
    link: Link
    layers: int
    hidden_size: int
    weight_bytes: int
    page_bytes: int

    def layouts(self, cost: StepCost) -> Layouts:
        """TP waits for its slowest card, and adds up twice in each layer, around a ring, in 16 bits."""
        held = [share / sum(self.shares) for share in self.shares]
        times, count = [part / speed for part, speed in zip(held, self.speeds, strict=True)], len(held)
        row_bytes, hops, link = 2 * self.hidden_size, 2 * self.layers * 2 * (count - 1), self.link
        sums = hops * link.latency_s, hops * row_bytes / count / link.bytes_per_s, 0, 0
        tp = StepCost(*(max(times) * own + more for own, more in zip(astuple(cost), sums, strict=True)))
        piped = StepCost(*(sum(times) * own for own in astuple(cost)))
        pp = Pipeline(piped, tuple(time / sum(times) for time in times), link, row_bytes)
        sent = max(part * (1 - part) for part in held)  # A card keeps the cells that it has in both.
        return Layouts(tp, pp, FlipCost(self.weight_bytes, PoolSizes(self.page_bytes), sent / link.bytes_per_s))
