"""What all the front ends of a model share, behind the messages of `protocol.control`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from ledgerserve.controller.client import NO_REPLICA
from ledgerserve.controller.lora.registry import AdapterRegistry
from ledgerserve.controller.memory_manager import MemoryManager
from ledgerserve.controller.metrics import Metrics, render
from ledgerserve.controller.model_memory import RELEASED, ModelMemory
from ledgerserve.controller.replicas.restarts import Restarter
from ledgerserve.controller.sequences import Sink
from ledgerserve.controller.weights.updater import WeightUpdater
from ledgerserve.observability.logs import first_log_settings, set_log_level
from ledgerserve.protocol import control
from ledgerserve.protocol.adapters import AdapterRef
from ledgerserve.protocol.control import AbortSequences, Admin, ModelStatus, Observation, Receive, SubmitRequest
from ledgerserve.protocol.errors import RequestError, UnavailableError
from ledgerserve.protocol.messages import ForgetAdapter, PauseMode

LEAVING = "The server is about to shut down. It still serves, but send new requests to another one."


@dataclass(slots=True, eq=False)
class _Request:
    frontend: int
    key: int
    rids: list[str]
    unfinished: int
    ids: list[int] = field(default_factory=list)  # Of its sequences. Empty while it is pending.
    aborted: set[int] = field(default_factory=set)  # The indices of those that were aborted meanwhile.
    adapters: dict[str, AdapterRef] = field(default_factory=dict)  # Those that it holds, by name.


class ModelController:
    """A `Controller` in the front end's own process. The models of a server share `manager` and `all_metrics`."""

    def __init__(
        self,
        memory: ModelMemory,
        manager: MemoryManager,
        weights: WeightUpdater,
        adapters: AdapterRegistry,
        restarter: Restarter,
        all_metrics: Sequence[Metrics],
    ) -> None:
        self._all_metrics, self._adapters, self._restarter = all_metrics, adapters, restarter
        adapters.on_unused = lambda digest: memory.client.tell_all(ForgetAdapter(digest))
        self.client, self.memory, self._manager, self._weights = memory.client, memory, manager, weights
        self._frontends: list[Receive] = []
        self._requests: dict[tuple[int, int], _Request] = {}
        self._by_rid: dict[str, _Request] = {}
        self._created_s, self._log_settings = int(time.time()), first_log_settings(memory.config)
        self.is_leaving = False  # It is about to stop, and tells load balancers so.
        weights.abort_all = partial(self._abort_by_rid, None)

    def attach(self, receive: Receive) -> int:
        self._frontends.append(receive)
        return len(self._frontends) - 1

    def detach(self, frontend: int) -> None:
        """Its process has ended, so its requests are aborted."""
        self._frontends[frontend] = lambda key, index, event: None
        for request in [request for request in self._requests.values() if request.frontend == frontend]:
            self._abort(request, list(range(len(request.rids))))

    async def submit(self, message: SubmitRequest) -> list[int] | None:
        client, memory, sequences = self.client, self.memory, message.sequences
        if reason := memory.refusal or client.unhealthy():
            raise UnavailableError(reason)
        if used := next((rid for rid in message.rids if rid in self._by_rid), None):
            raise RequestError(f"A request with the `rid` {used!r} is still running. Use another.", "rid")
        arrived_s = time.monotonic()
        request = _Request(message.frontend, message.key, message.rids, len(sequences))
        self._requests[request.frontend, request.key] = request
        self._by_rid |= dict.fromkeys(request.rids, request)
        longest = max((len(sequence.tokens) + sequence.max_new_tokens for sequence in sequences), default=1)
        try:
            if any(message.adapters):
                await self._hold_adapters(request, message)
            if not memory.pending.is_open(longest):
                with client.queue_place(sequences):
                    await memory.pending.wait(longest, lambda: 0 < len(request.aborted) == len(sequences))
            if longest > memory.pool_tokens:
                return None
            sink = Sink(partial(self._frontends[request.frontend], request.key), partial(self._note_end, request))
            request.ids = client.submit(sequences, sink, streaming=message.streaming)
        finally:
            if not request.ids:
                self._forget(request)
        memory.note_use(opened=bool(request.ids))
        self._abort(request, list(request.aborted))
        ranks = list(map(client.rank_of, request.ids))
        for rank in ranks:
            client.metrics.count_stage(rank, "request_process", time.monotonic() - arrived_s)
        return ranks

    def abort(self, command: AbortSequences) -> None:
        if request := self._requests.get((command.frontend, command.key)):
            self._abort(request, command.indices, complete=command.complete)

    async def admin(self, command: Admin[Any]) -> Any:
        match command:
            case control.AbortByRid():
                return self._abort_by_rid(command.rid)
            case control.ReadHealth():
                return self._health()
            case control.ReadLoads():
                return self._loads()
            case control.ReadReplicas():
                return list(map(replace, self._restarter.replicas))
            case control.RenderMetrics():
                return render(self._all_metrics)
            case control.ChangeLogSettings():
                return self._change_log_settings(command.changes)
            case control.FlushCache():
                return await self.client.flush()
            case control.ProbeHealth():
                return await self.client.probe()
            case control.SetProfile():
                return await self.memory.jobs.profile(command.job)
            case control.SetLayout():
                return await self.memory.jobs.flip(command.layout)
            case control.PauseGeneration():
                return await self._pause(command.mode)
            case _ if isinstance(command, control.WeightCommand):
                return await self._weights.do(command)
            case control.LoadAdapter():
                return await self._adapters.load(command.source, None, in_place=command.in_place)
            case control.UnloadAdapter():
                return self._adapters.unload(command.name)
            case control.MemoryBudget(budget_bytes=int(budget_bytes)):
                return await self._manager.set_budget(budget_bytes)
            case control.MemoryBudget():
                return await self._manager.measure()
            case control.ListTenants():
                return self._manager.describe()
            case control.ReleaseMemory():
                return await self._manager.release(command.parts, command.model)
            case control.RestoreMemory():
                return await self._manager.restore(command.parts, command.model)
        raise AssertionError(f"the controller has no command {type(command).__name__}")

    def record(self, observation: Observation) -> None:
        self.client.metrics.count_http(observation)

    def status(self) -> ModelStatus:
        client, weights = self.client, self._weights
        identity = weights.model_path, weights.version, self._created_s, self._log_settings
        ranks = client.workers, client.hosts, client.sizes
        return ModelStatus(self.memory.pool_tokens, *identity, *ranks, self._adapters.loaded, self.memory.wanted_tokens)

    def _change_log_settings(self, changes: dict[str, Any]) -> control.LogSettings:
        self._log_settings = replace(self._log_settings, **changes)
        if "log_level" in changes:
            set_log_level(changes["log_level"])
        return self._log_settings

    def _health(self) -> control.Health:
        unhealthy = self.client.health()
        unready = unhealthy or (RELEASED if self.memory.released_by_admin else self._weights.obstacle)
        unready = LEAVING if self.is_leaving else unready or (None if self.client.reports else NO_REPLICA)
        return control.Health(unhealthy, unready, *map(self._restarter.notice, ("failed", "restarting")))

    def _loads(self) -> list[control.RankLoad]:
        metrics, reports = self.client.metrics, {report.stats.dp_rank: report for report in self.client.reports}
        return [
            control.RankLoad(replace(report, events=[]), metrics.throughput(rank), metrics.hit_rate(rank))
            for rank, report in reports.items()
        ]

    async def _hold_adapters(self, request: _Request, message: SubmitRequest) -> None:
        for name, sequence in zip(message.adapters, message.sequences, strict=True):
            if name and name not in request.adapters:
                request.adapters[name] = await self._adapters.hold(name)
            sequence.adapter = request.adapters[name] if name else None

    async def _pause(self, mode: PauseMode | None) -> None:
        if mode is None:
            try:
                await self._weights.end_with_pause()
            finally:
                await self.memory.jobs.unpause("admin")
                self.memory.reject_if_released()
            return
        for request in self._requests.values() if mode == "abort" else ():
            if not request.ids:  # The schedulers abort the others.
                self._abort(request, list(range(len(request.rids))))
        await self.memory.jobs.pause("admin", mode)

    def _abort_by_rid(self, rid: str | None) -> None:
        for request in self._requests.values() if rid is None else filter(None, [self._by_rid.get(rid)]):
            self._abort(request, [index for index, own in enumerate(request.rids) if rid in (None, own)])

    def _abort(self, request: _Request, indices: list[int], *, complete: bool = False) -> None:
        if not request.ids:
            request.aborted.update(indices)
            self.memory.pending.notify()
        for index in indices if request.ids else ():
            self.client.abort(request.ids[index], complete=complete)

    def _note_end(self, request: _Request) -> None:
        request.unfinished -= 1
        if not request.unfinished:
            self._forget(request)
            self.memory.note_use(opened=-1)

    def _forget(self, request: _Request) -> None:
        del self._requests[request.frontend, request.key]
        self._adapters.release(request.adapters.values())
        for rid in set(request.rids):
            del self._by_rid[rid]
