"""Starts a lost replica again, within a limit, and lets it serve once it is like the others."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ledgerserve.controller.model_memory import ModelMemory
from ledgerserve.controller.replicas.catch_up import CatchUp
from ledgerserve.controller.weights.updater import WeightUpdater
from ledgerserve.protocol.control import ReplicaStatus
from ledgerserve.protocol.errors import LedgerserveError

logger = logging.getLogger(__name__)

WINDOW_S = 600  # Of --max-replica-restarts.
START_DELAYS_S = 0.0, 2.0, 10.0  # Before each try. A replica whose starts all fail is given up.
_WEIGHTS_POLL_S = 0.5


class Restarter(Collector):
    """A server with one replica never loses it: the server fails instead."""

    def __init__(self, memory: ModelMemory, weights: WeightUpdater) -> None:
        self._config, self._client, self._memory, self._weights = memory.config, memory.client, memory, weights
        self.replicas = [ReplicaStatus(number) for number in range(len(self._client.workers))]
        self._restarted_s = [deque[float]() for _ in self.replicas]
        self._tasks: set[asyncio.Task[None]] = set()
        self._client.on_loss = self._begin
        self._client.metrics.registry.register(self)

    def notice(self, state: str) -> str | None:
        """What has become of the replicas in that state, if there are any."""
        return " ".join(self._client.lost[one.dp_rank] for one in self.replicas if one.state == state) or None

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def collect(self) -> Iterator[Metric]:
        model, failover = self._client.metrics.model_labels, self._client.failover
        restarts = CounterMetricFamily(
            "ledgerserve:replica_restarts_total", "Starts of a replica after its first.", labels=[*model, "dp_rank"]
        )
        for one in self.replicas:
            restarts.add_metric([*model.values(), str(one.dp_rank)], one.restarts)
        yield restarts
        for kind, name, meaning, value in (
            (CounterMetricFamily, "moved_requests_total", "Sequences that left a failed replica.", failover.moves),
            (CounterMetricFamily, "fatal_requests_total", "Requests that two replicas failed on.", failover.convicted),
            (GaugeMetricFamily, "held_requests", "Sequences that wait for a replica.", len(failover.held)),
        ):
            family = kind(f"ledgerserve:{name}", meaning, labels=list(model))
            family.add_metric(list(model.values()), value)
            yield family

    def _begin(self, number: int, reason: str) -> None:
        def end(task: "asyncio.Task[None]") -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                logger.error("DP rank %d can no longer be restarted.", number, exc_info=error)
                self._client.fail("The restart of a replica has met a bug. The log has the cause.")

        replica = self.replicas[number]
        replica.state = "restarting"
        self._note_failure(replica, reason)
        self._tasks.add(task := asyncio.create_task(self._restart(replica)))
        task.add_done_callback(end)

    async def _restart(self, replica: ReplicaStatus) -> None:
        number, most, began_s = replica.dp_rank, self._config.max_replica_restarts, time.monotonic()
        for delay_s in START_DELAYS_S:
            await asyncio.sleep(delay_s)
            if not self._may_restart(replica):
                return self._give_up(replica, f"It is at --max-replica-restarts ({most} in {WINDOW_S // 60} minutes).")
            try:
                await self._start(replica)
            except LedgerserveError as error:
                if self._client.has_ended:
                    return None
                self._client.drop(number, str(error))
                self._note_failure(replica, str(error))
                logger.error("DP rank %d did not restart. %s", number, error)
            else:
                return logger.info("DP rank %d serves again after %.1f s.", number, time.monotonic() - began_s)
        return self._give_up(replica, f"It failed to start {len(START_DELAYS_S)} times in a row.")

    def _note_failure(self, replica: ReplicaStatus, reason: str) -> None:
        replica.last_failure = reason
        self._client.lost[replica.dp_rank] = f"DP rank {replica.dp_rank} is restarting. {reason}"

    def _may_restart(self, replica: ReplicaStatus) -> bool:
        times, now_s = self._restarted_s[replica.dp_rank], time.monotonic()
        while times and times[0] < now_s - WINDOW_S:
            times.popleft()
        return len(times) < self._config.max_replica_restarts

    async def _start(self, replica: ReplicaStatus) -> None:
        async def join() -> str | None:
            if obstacle := await catch_up.bring_up():
                return obstacle
            self._client.admit(number)
            replica.state = "serving"
            return None

        number, catch_up = replica.dp_rank, CatchUp(replica.dp_rank, self._memory, self._weights)
        replica.restarts += 1
        self._restarted_s[number].append(time.monotonic())
        await self._client.restart(number)
        while obstacle := await self._memory.jobs.exclusive(join, needs_replica=False):
            notice = f"DP rank {number} has restarted, and waits for its weights. {obstacle}"
            if notice != self._client.lost[number]:
                self._client.lost[number] = notice
                logger.warning("%s", notice)
            await asyncio.sleep(_WEIGHTS_POLL_S)

    def _give_up(self, replica: ReplicaStatus, why: str) -> None:
        replica.state = "failed"
        notice = f"DP rank {replica.dp_rank} is out of service until the server is restarted."
        self._client.give_up(replica.dp_rank, f"{notice} {why} {replica.last_failure}")
        logger.error("%s %s", notice, why)
        if all(one.state == "failed" for one in self.replicas):
            self._client.fail(f"No replica is left. {replica.last_failure}")
