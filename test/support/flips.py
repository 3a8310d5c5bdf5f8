"""Ranks that flip after every step."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

from support.speculation import Engine

from ledgerserve.model_executor.flip.flipper import Flipper
from ledgerserve.model_executor.maintainer import WorkerMaintainer
from ledgerserve.protocol.groups import STATE
from ledgerserve.protocol.maintenance import Flip
from ledgerserve.protocol.messages import ForceLayout
from ledgerserve.protocol.phase import other_than
from ledgerserve.scheduler.phase.costs import FlipCost
from ledgerserve.scheduler.phase.state import Phase

# Loaded by every process of a server. While the file exists, the policy always wants the other layout after a step.
_ALWAYS = """
import os, sys

if "ledgerserve.runtime.rank_main" in sys.orig_argv:
    from ledgerserve.scheduler.phase.state import Phase

    flip, at = Phase._flip, [0]

    def flip_and_note(self, now_s):
        at[0] = self._scheduler.steps
        flip(self, now_s)

    def pays(self, now_s):
        return os.path.exists({switch!r}) and at[0] < self._scheduler.steps + len(self._scheduler.in_flight)

    Phase._flip, Phase._pays = flip_and_note, pays
"""


def flipping_while_there_is(switch):
    """An environment for a server."""
    (switch.parent / "sitecustomize.py").write_text(_ALWAYS.format(switch=str(switch)))
    return os.environ | {"PYTHONPATH": str(switch.parent)}


class FlippingEngine(Engine):
    """In threads. It flips after so many steps, and each flip leaves NaN in every page and state that is free."""

    def __init__(self, folder, *arguments, every=1, **settings):
        super().__init__(folder, *arguments, enable_phase_flip=True, **settings)
        self.maintain, self._every, self._flipped_at = self._executor.maintain, every, 0
        self._tickets, cost = itertools.count(), FlipCost(1, self.scheduler.sizes)
        self._phase = Phase(self.scheduler, self._executor, len(self.ranks), cost, None)

        def equip(number, rank):
            others = WorkerMaintainer(self.config, rank.spec, folder, rank.worker, rank.info.pools, rank=number)
            rank.group_worker.maintainer = _Spoiling(rank.worker, Flipper(rank.group_worker.shard, others))

        try:
            with ThreadPoolExecutor(len(self.ranks)) as threads:  # Their movers agree on sizes.
                list(threads.map(equip, itertools.count(), self.ranks))
            assert self.maintain(Flip("tp")).refusal is None
        except BaseException:
            self.close()
            raise

    def reach_tp(self):
        while not self._phase.reach("tp", 0.0)[0]:
            self._phase.tend(0.0)

    def _loop_parts(self):
        return {"maintainer": self._executor, "phase": self._phase}

    def _commands(self):
        if (steps := self.scheduler.steps + len(self.scheduler.in_flight)) < self._flipped_at + self._every:
            return []
        self._flipped_at = steps
        return [ForceLayout(next(self._tickets), other_than(self.scheduler.phase.layout))]


class _Spoiling:
    def __init__(self, worker, flipper):
        self._backend, self._groups, self._flipper = worker.backend, worker.spec.groups, flipper

    def maintain(self, job):
        outcome = self._flipper.maintain(job)
        if isinstance(job, Flip) and not outcome.refusal:
            pools = {group: self._backend.kv_pools(group) for group in self._groups}
            for group, views in (pools | {STATE: self._backend.state_pools()}).items():
                for view in views:
                    view[sorted(set(range(len(view))) - set(job.in_use.get(group, ())))] = 255
        return outcome
