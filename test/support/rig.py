"""The real scheduler and loop on the simulator's testbed, turned by hand and audited after every turn."""

import random
from collections import defaultdict

from ledgerserve.config.settings import Config
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.messages import Finished, SequenceRequest, Started, Submit, Token
from ledgerserve.simulator.model import right_output
from ledgerserve.simulator.testbed import COST, Pools, Testbed


def prompt(mark, length):
    return [mark * 10_000 + position for position in range(length)]


class Rig:
    def __init__(
        self,
        pool_tokens,
        *,
        depth=1,
        cost=COST,
        states=0,
        window=None,
        window_tokens=0,
        exchange=None,
        host_tokens=0,
        tower=None,
        layouts=None,
        **settings,
    ):
        config, self.sequences = Config(**settings), []
        device = PoolSizes(pool_tokens // config.page_size, window_tokens // config.page_size, states)
        host = PoolSizes(host_tokens // config.page_size, 4 * device.window_pages, 4 * states)
        pools = Pools(device, host if host_tokens else None, window, exchange, tower)
        self._bed = Testbed(
            config, pools, self.sequences, [], self._hear, random.Random(0), depth=depth, cost=cost, layouts=layouts
        )
        self.clock, self.scheduler, self.executor = self._bed.clock, self._bed.scheduler, self._bed.executor
        self.copier, self.floor = self._bed.copier, None
        self.cached, self.started, self.ended, self.answers = {}, {}, {}, {}  # In order of start and end.
        self.tokens, self.token_times, self.kv_events = defaultdict(list), defaultdict(list), []

    def send(self, command):
        self._bed.mailbox.injected.append(command)

    def submit(self, tokens, max_new_tokens, **fields):
        self.sequences.append(SequenceRequest(tokens=tokens, max_new_tokens=max_new_tokens, **fields))
        self.send(Submit(len(self.sequences) - 1, self.sequences[-1]))
        return len(self.sequences) - 1

    def run(self, tokens, max_new_tokens, **fields):
        """One request to its end. Gives its id."""
        id = self.submit(tokens, max_new_tokens, **fields)
        self.finish()
        return id

    def turn(self, times=1):
        for _ in range(times):
            self._bed.loop.turn()
            self._bed.check()

    def until(self, condition, most_turns=5000):
        for _ in range(most_turns):
            self.turn()
            if condition():
                return
        raise AssertionError(f"still not after {most_turns} turns: {self.scheduler.stats()}")

    def finish(self):
        self.until(lambda: self._bed.loop.idle and not self._bed.copier.in_flight)
        assert len(self.ended) == len(self.sequences)
        assert self.scheduler.ledger.held == self.scheduler.ledger.committed == 0
        for id, end in self.ended.items():
            assert end.reason in ("abort", "error") or self.tokens[id] == right_output(self.sequences[id])

    def _hear(self, report):
        self.answers |= {answer.ticket: answer.refusal for answer in report.answers}
        self.floor = report.floor
        self.kv_events += report.kv_events
        for event in report.events:
            assert event.id not in self.ended
            if isinstance(event, Started):
                self.cached[event.id], self.started[event.id] = event.cached_tokens, event
            elif isinstance(event, Token):
                self.tokens[event.id].append(event.token)
                self.token_times[event.id].append(self.clock.now_s)
            elif isinstance(event, Finished):
                self.ended[event.id] = event
