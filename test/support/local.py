"""The real scheduler, step loop, worker and copier of one rank, on a thread of the test's own process."""

import asyncio
import itertools
import queue
import threading
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

import numpy as np
from support.server import wait_until
from support.workers import make_worker

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.vision.reader import with_vision
from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.disaggregation.bootstrap_server import bootstrap_server
from ledgerserve.model_executor.distributed.start import LoadedRank
from ledgerserve.model_executor.maintainer import WorkerMaintainer
from ledgerserve.model_executor.sampling.grammar_unblocker import GrammarUnblocker
from ledgerserve.protocol.copies import KvTransfer
from ledgerserve.protocol.messages import (
    Finished,
    Flush,
    Maintain,
    Pause,
    Resize,
    Resume,
    Routed,
    SequenceRequest,
    Started,
    Submit,
    Token,
)
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.runtime.tiers import RankTiers
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.scheduler.split import Split

PREFILL = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}
DECODE = {"disaggregation_mode": "decode"}
_ROOMS = itertools.count(1)


@dataclass
class Reply:
    id: int
    started: Started | None = None
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    experts: dict = field(default_factory=dict)  # By position.
    finished: Finished | None = None
    ended: threading.Event = field(default_factory=threading.Event)

    def wait(self):
        assert self.ended.wait(120), "the sequence did not end"
        return self

    @property
    def bits(self):
        assert self.wait().finished.reason == "length", self.finished
        return self.tokens, self.logprobs

    @property
    def error(self):
        assert self.wait().finished.reason == "error", self.finished
        return self.finished.message


def _alone(own, kind, once=False):
    return [own]


class Local:
    def __init__(self, folder, **settings):
        config = Config(**{"max_total_tokens": 1024, "cpu_threads": 1, "chunked_prefill_size": 48} | settings)
        self.report, self.copied, self.unmet = None, [], 0
        self._inbox, self._ids, self._replies, self._answers = queue.SimpleQueue(), itertools.count(), {}, {}
        self._front, self._stack = asyncio.new_event_loop(), AsyncExitStack()
        self._threads, self._open, self.tiers = (
            [threading.Thread(target=self._front.run_forever, daemon=True)],
            True,
            None,
        )
        self._threads[0].start()
        try:
            self.config = self.run(self._stack.enter_async_context(bootstrap_server(config)))
            self._load(folder, self.config)
        except BaseException:
            self.close()
            raise

    def _load(self, folder, config):
        spec = with_vision(read_model_spec(folder, config), folder, config).in_groups(config)
        self.worker = make_worker(folder, config, spec=spec)
        spec, info, rank_info = self.worker.spec, self.worker.info, config.topology.rank_info(0)
        rank = LoadedRank(self.worker, spec, info, None)
        self.tiers = tiers = RankTiers(config, rank, folder, rank_info, "127.0.0.1", _alone, self.post)
        unblockers = {"grammar": GrammarUnblocker(self.worker.grammars, self.post)} | tiers.unblockers
        scheduler = Scheduler(
            config, info.pools, spec.context_length, host=tiers.host, window=info.window, tower=info.tower
        )
        self.report = scheduler.report()
        maintainer = WorkerMaintainer(config, spec, folder, self.worker, info.pools, tiers)
        loop = StepLoop(
            scheduler,
            self.worker,
            self,
            time.monotonic,
            copier=tiers,
            maintainer=maintainer,
            unblockers=unblockers,
            split=Split.of(config, scheduler, info.exchange),
        )

        def turn_until_closed():
            while self._open:
                loop.turn()

        self._threads.append(threading.Thread(target=turn_until_closed, daemon=True))
        self._threads[1].start()

    def run(self, job):
        return asyncio.run_coroutine_threadsafe(job, self._front).result()

    def close(self):
        if not self._open:
            return
        self._open = False
        self._inbox.put(None)
        for thread in self._threads[1:]:
            thread.join()
        if self.tiers:
            self.tiers.close()
        self.run(self._stack.aclose())
        self._front.call_soon_threadsafe(self._front.stop)
        self._threads[0].join()
        self._front.close()

    def drain(self, timeout_s):
        commands = []
        with suppress(queue.Empty):
            commands.append(self._inbox.get(timeout=timeout_s))
        while not self._inbox.empty():
            commands.append(self._inbox.get())
        return [command for command in commands if command is not None]

    def send(self, report):
        self.copied += report.copied
        self.unmet += report.failed_bootstraps
        self.report = report
        self._answers |= {answer.ticket: answer for answer in report.answers}
        for event in report.events:
            reply = self._replies[event.id]
            if isinstance(event, Started):
                reply.started = event
            elif isinstance(event, Token):
                reply.tokens.append(event.token)
                reply.logprobs.append(event.logprobs.logprob)
            elif isinstance(event, Routed):
                ids = np.frombuffer(event.choices.ids, np.int32).reshape(event.choices.tokens, -1)
                reply.experts |= enumerate(ids.tolist(), event.choices.first)
            elif isinstance(event, Finished):
                reply.finished = event
                reply.ended.set()

    def post(self, command):
        self._inbox.put(command)

    def submit(self, tokens, new_tokens=12, *, seed=0, grammar=None, experts_from=None, **fields):
        sampling = Sampling(temperature=1.0, seed=seed, logprobs=True, grammar=grammar, experts_from=experts_from)
        reply = Reply(next(self._ids))
        self._replies[reply.id] = reply
        self.post(
            Submit(reply.id, SequenceRequest(tokens=tokens, max_new_tokens=new_tokens, sampling=sampling, **fields))
        )
        return reply

    def generate(self, tokens, new_tokens=12, **fields):
        """Also waits for the copies that follow it."""
        reply = self.submit(tokens, new_tokens, **fields).wait()
        self.assert_balanced()
        return reply

    def flush(self):
        assert self._ask(Flush).refusal is None

    def pause(self, mode="in_place"):
        self._ask(lambda ticket: Pause(ticket, mode))

    def resume(self):
        self._ask(Resume)

    def maintain(self, job, *, discard=True):
        assert self._ask(lambda ticket: Maintain(ticket, job, discard)).refusal is None

    def resize(self, sizes):
        assert self._ask(lambda ticket: Resize(ticket, sizes)).refusal is None

    def _ask(self, make):
        self.post(make(ticket := next(self._ids)))
        return wait_until(lambda: self._answers.get(ticket))

    def pages_moved(self, kind):
        return sum(done.pages for done in self.copied if done.kind == kind)

    def assert_balanced(self):
        wait_until(lambda: self.report.stats.running + self.report.stats.waiting == 0, what="the end of all work")
        assert not self.report.copying
        for pool in self.report.stats.pools.values():
            assert pool.held == pool.committed == 0 and pool.free + pool.cached == pool.capacity, self.report.stats


def new_kv_transfer(prefill, room=None):
    return KvTransfer(room=room or next(_ROOMS), host="127.0.0.1", port=prefill.config.disaggregation_bootstrap_port)


def hand_over(prefill, decode, tokens, new_tokens=12, **fields):
    """Sends a request to both, as a router does. Gives both replies, which may not have ended."""
    kv_transfer = new_kv_transfer(prefill)
    return prefill.submit(tokens, 1, kv_transfer=kv_transfer, **fields), decode.submit(
        tokens, new_tokens, kv_transfer=kv_transfer, **fields
    )
