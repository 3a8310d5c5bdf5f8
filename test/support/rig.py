"""The real scheduler and loop on the simulator's checking executor, turned by hand and audited after every turn."""

import itertools
import random
from collections import defaultdict

from ledgerserve.protocol.config import Config
from ledgerserve.protocol.messages import Finished, Started, Submit, Token, Work
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.simulator.audit import Auditor
from ledgerserve.simulator.executor import CheckingExecutor, Clock
from ledgerserve.simulator.scenario import COST, right_output
from ledgerserve.simulator.world import ScriptedMailbox


def prompt(mark, length):
    return [mark * 10_000 + position for position in range(length)]


class Rig:
    def __init__(self, pool_tokens, *, depth=1, cost=COST, **settings):
        config, self.clock = Config(**settings), Clock()
        pages = pool_tokens // config.page_size
        self.scheduler = Scheduler(config, pages, pool_tokens, cost)
        self.executor = CheckingExecutor(
            self.clock, cost, pages=pages, page_size=config.page_size, rng=random.Random(0)
        )
        self._mailbox = ScriptedMailbox([], self.clock, self._hear)
        self._loop = StepLoop(self.scheduler, self.executor, self._mailbox, lambda: self.clock.now_s, depth)
        self._auditor = Auditor(self.scheduler, config.max_running_requests)
        self._ids = itertools.count()
        self.works, self.cached, self.ended, self.answers = {}, {}, {}, {}  # In order of submission, start and end.
        self.tokens, self.token_times = defaultdict(list), defaultdict(list)

    def send(self, command):
        self._mailbox.injected.append(command)

    def submit(self, tokens, max_new_tokens, **fields):
        self.works[id := next(self._ids)] = Work(tokens=tokens, max_new_tokens=max_new_tokens, **fields)
        self.send(Submit(id, self.works[id]))
        return id

    def turn(self, times=1):
        for _ in range(times):
            self._loop.turn()
            self._auditor.check(self.executor.pages_in_use())

    def until(self, condition, most_turns=5000):
        for _ in range(most_turns):
            self.turn()
            if condition():
                return
        raise AssertionError(f"still not after {most_turns} turns: {self.scheduler.books()}")

    def finish(self):
        self.until(lambda: self._loop.idle)
        assert self.ended.keys() == self.works.keys()
        assert self.scheduler.ledger.held == self.scheduler.ledger.committed == 0
        for id, end in self.ended.items():
            assert end.reason in ("abort", "error") or self.tokens[id] == right_output(self.works[id])

    def _hear(self, report):
        self.answers |= {answer.ticket: answer.refusal for answer in report.answers}
        for event in report.events:
            assert event.id not in self.ended
            if isinstance(event, Started):
                self.cached[event.id] = event.cached_tokens
            elif isinstance(event, Token):
                self.tokens[event.id].append(event.token)
                self.token_times[event.id].append(self.clock.now_s)
            elif isinstance(event, Finished):
                self.ended[event.id] = event
