"""When the other layout pays. All amounts are seconds, by the measured costs.

One layout is home: the one that would have done the recent work sooner, had it been fixed. Leaving it takes a gain in
sight that pays for the round trip. A guess about work that is not in sight may only spend credit, which is the lead
that the flips have won over staying at home, and a small share of the time. So no load leaves it far behind.
"""

from bisect import bisect_left

from ledgerserve.protocol.phase import Layout, other_than
from ledgerserve.scheduler.phase.costs import LayoutCost, Work

_MARGIN = 1.1  # On a round trip, for what the costs leave out, such as a pipeline's draining.
_STAKE = 0.02  # Of the time, which wrong guesses may cost.
_MEMORY_TRIPS = 20  # The most that the lead and the credit hold.
_MOST_FLIPPING = 0.5  # Of the time.


class FlipPolicy:
    def __init__(self, costs: dict[Layout, LayoutCost], chunk_tokens: int) -> None:
        self._costs, self._chunk_tokens = costs, chunk_tokens
        self._home: Layout = "tp"
        self._lead = 0.0  # Of home over the other, had each been fixed.
        self._credit = 0.0
        self._regret = 0.0  # What the other layout would have saved, since the moment from which that is most.
        self._may_leave_s = 0.0

    def pays(self, layout: Layout, ahead: Work, trip_s: float, now_s: float) -> bool:
        """`ahead` is the admitted prompts, or without any the tokens that the streams are expected to want."""
        gain = self._gain(layout, ahead)
        if gain <= 0:
            return False
        if layout != self._home:  # The way back was paid for on leaving, but the next long prompt may be near.
            return gain + self._regret > min(max(self._credit, trip_s / (10 if layout == "pp" else 2)), trip_s)
        if now_s < self._may_leave_s:
            return False
        if gain > _MARGIN * trip_s:
            return bool(ahead.prompts) or self._credit > -trip_s  # A stream may stop early, or a prompt come.
        return gain + self._regret > _MARGIN * trip_s and self._credit > trip_s

    def threshold_tokens(self, trip_s: float, most: int) -> int | None:
        """The shortest prompt for which it would leave TP, if any."""
        gains = range(1, most + 1)
        at = bisect_left(gains, _MARGIN * trip_s, key=lambda tokens: self._gain("tp", self.prompts([(0, tokens)])))
        return gains[at] if at < most else None

    def prompts(self, rows: list[tuple[int, int]]) -> Work:
        chunks = sum(count for _, count in rows) / self._chunk_tokens
        return Work(rows, max(chunks, 1), chunks)

    def observe_step(self, layout: Layout, work: Work, seconds: float, trip_s: float) -> None:
        self._costs[layout].observe(work, seconds)
        taken, gain = self._costs[layout].seconds(work), self._gain(layout, work)
        self._regret = max(self._regret + gain, 0)
        at_home = layout == self._home
        self._lead = min(self._lead + (-gain if at_home else gain), _MEMORY_TRIPS * trip_s)
        self._credit = min(self._credit + _STAKE * taken - (0 if at_home else gain), _MEMORY_TRIPS * trip_s)
        if self._lead < -trip_s:
            self._credit += self._lead + (0 if at_home else trip_s / 2)  # It no longer owes the way back.
            self._home, self._lead = other_than(self._home), -self._lead

    def observe_flip(self, to: Layout, seconds: float, now_s: float) -> None:
        self._regret = 0.0
        if to != self._home:  # Both ways are charged now, so that the credit is what may still be lost.
            self._credit -= 2 * seconds
            self._may_leave_s = now_s + 2 * seconds / _MOST_FLIPPING

    def observe_rest(self) -> None:
        """It has been idle for so long that a pipeline would have gone back to TP, so PP's lead is void."""
        self._home, self._lead, self._regret = "tp", max(self._lead, 0) if self._home == "tp" else 0.0, 0.0

    def _gain(self, layout: Layout, work: Work) -> float:
        return self._costs[layout].seconds(work) - self._costs[other_than(layout)].seconds(work)
