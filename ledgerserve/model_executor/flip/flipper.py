"""Does one rank's part in a flip. All flip or none does, and a refusal comes before the first byte moves."""

import time

from ledgerserve.model_executor.distributed.shard import ShardRunner
from ledgerserve.model_executor.flip.mover import Mover
from ledgerserve.model_executor.maintainer import WorkerMaintainer
from ledgerserve.protocol.maintenance import Flip, Job, Outcome


class Flipper:
    """A `Maintainer` that passes all other jobs on. A failure in the middle of a flip ends the rank."""

    def __init__(self, shard: ShardRunner, others: WorkerMaintainer) -> None:
        worker = shard.worker
        assert worker.flipping is not None
        self._shard, self._others = shard, others
        self._mover = Mover(worker.spec, worker.backend, shard.network, *worker.flipping.memory)

    def maintain(self, job: Job) -> Outcome:
        if not isinstance(job, Flip):
            return self._others.maintain(job)
        began_s, obstacle = time.perf_counter(), self._others.obstacle
        if not self._shard.network.all_agree(obstacle is None):
            return Outcome(obstacle or "Another rank cannot flip now.")
        self._mover.move(job.to, job.in_use)
        self._shard.take_layout(job.to)
        self._shard.worker.backend.mark().wait()
        return Outcome(seconds=time.perf_counter() - began_s)
