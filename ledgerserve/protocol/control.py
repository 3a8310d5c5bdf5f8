"""What a front end and a model's controller say to each other. All of it is data, so they need not share a process."""

from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import msgspec

from ledgerserve.protocol.adapters import AdapterSource, LoadedAdapter
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.maintenance import Part, Profile
from ledgerserve.protocol.messages import Event, PauseMode, Report, SequenceRequest, WorkerInfo
from ledgerserve.protocol.phase import Layout
from ledgerserve.protocol.updates import Rendezvous, TensorSpec

R = TypeVar("R")
Receive = Callable[[int, int, Event], None]  # Takes a request's key, a sequence's index in it, and its event.


class SubmitRequest(msgspec.Struct, gc=False):
    frontend: int  # Which gets the events,
    key: int  # under this number of its own.
    sequences: list[SequenceRequest]
    rids: list[str]  # For each sequence.
    streaming: bool
    adapters: list[str | None] = []  # By name, for each sequence. The controller sets their `adapter` from these.


class AbortSequences(msgspec.Struct, gc=False):
    frontend: int
    key: int
    indices: list[int]
    complete: bool = False  # The answer is whole, as at a stop string.


class HttpReply(msgspec.Struct, frozen=True, gc=False):
    endpoint: str  # The route's template, never the path: a label must not take its values from clients.
    method: str
    status: int


Observation = HttpReply  # What only a front end sees, for the metrics.


class LogSettings(msgspec.Struct, frozen=True, gc=False):
    """What an operator can change while the server runs."""

    log_level: str
    log_requests: bool
    log_requests_level: int
    log_requests_format: str
    trace_level: int

    @property
    def watches_requests(self) -> bool:
        return self.log_requests or self.trace_level > 0


class ModelStatus(msgspec.Struct, gc=False):
    """What seldom changes. A front end in another process keeps a copy."""

    pool_tokens: int  # What a request may count on.
    model_path: str
    weight_version: str
    created_s: int
    log_settings: LogSettings
    workers: list[WorkerInfo]  # These two are by DP rank.
    hosts: list[str]
    sizes: PoolSizes  # Of each rank's pools.
    adapters: dict[str, LoadedAdapter] = {}  # By name.
    wanted_tokens: int = 0  # What `pool_tokens` will be again, while --min-free-memory keeps it lower.


class Health(NamedTuple):
    unhealthy: str | None
    unready: str | None
    degraded: str | None  # A replica is lost for good, and the others serve.
    restarting: str | None


class ReplicaStatus(msgspec.Struct, gc=False):
    dp_rank: int
    state: Literal["serving", "restarting", "failed"] = "serving"
    restarts: int = 0
    last_failure: str | None = None


class RankLoad(NamedTuple):
    report: Report  # Its latest, without the events.
    throughput: float
    hit_rate: float


class MemoryStatus(NamedTuple):
    budget_bytes: int
    floor_bytes: int
    resident_bytes: int | None
    released_bytes: int | None = None
    wanted_bytes: int | None = None  # With --min-free-memory: the budget that it grows back to,
    short_bytes: int | None = None  # and what the floor keeps it from giving.


class Admin(msgspec.Struct, Generic[R]):
    """A command whose reply is an R. A refusal is a RequestError."""


class AbortByRid(Admin[None]):
    rid: str | None  # None stands for all.


class ReadHealth(Admin[Health]):
    """Waits for nothing. It has the ranks pinged, so that a later call tells of one that is frozen."""


class ReadLoads(Admin[list[RankLoad]]):
    """Of the live DP ranks."""


class ChangeLogSettings(Admin[LogSettings]):
    changes: dict[str, Any]


class ReadReplicas(Admin[list[ReplicaStatus]]):
    """By DP rank."""


class FlushCache(Admin[str | None]):
    """Gives why it could not be flushed, if so."""


class ProbeHealth(Admin[str | None]):
    """Waits for a step on each rank. Gives what is wrong, if anything."""


class SetProfile(Admin[None]):
    job: Profile


class SetLayout(Admin[None]):
    layout: Layout


class PauseGeneration(Admin[None]):
    mode: PauseMode | None  # None ends the pause.


class UpdateWeights(Admin[int]):
    """From a folder. Gives the number of paused sequences."""

    model_path: str
    version: str | None
    abort: bool
    flush: bool
    keep_pause: bool


class Broadcasts(msgspec.Struct, tag=True):
    group: str
    tensors: list[TensorSpec]
    flattened: bool


class Safetensors(msgspec.Struct, tag=True):
    data: bytes


class UpdateTensors(Admin[str | None]):
    """One bucket of an update. Gives why requests still wait, if they do."""

    source: Broadcasts | Safetensors
    version: str | None
    abort: bool
    flush: bool
    last: bool | None = None  # None if the sender does not say whether more will come.


class BeginUpdate(Admin[None]):
    pass


class EndUpdate(Admin[None]):
    pass


class SetWeightVersion(Admin[None]):
    version: str
    abort: bool


class JoinTrainer(Admin[None]):
    group: Rendezvous


class LeaveTrainer(Admin[None]):
    group: str


WeightCommand = UpdateWeights | UpdateTensors | BeginUpdate | EndUpdate | SetWeightVersion | JoinTrainer | LeaveTrainer


class LoadAdapter(Admin[None]):
    source: AdapterSource
    in_place: bool  # It may take a name that is in use.


class UnloadAdapter(Admin[None]):
    name: str


class MemoryBudget(Admin[MemoryStatus]):
    """This and those below are about all the server's models."""

    budget_bytes: int | None = None  # None only measures.


class ListTenants(Admin[dict[str, Any]]):
    pass


class RenderMetrics(Admin[bytes]):
    pass


class ReleaseMemory(Admin[None]):
    parts: frozenset[Part]
    model: str | None


class RestoreMemory(Admin[None]):
    parts: frozenset[Part]
    model: str | None


class Controller(Protocol):
    def attach(self, receive: Receive) -> int:
        """Gives a new front end its number."""

    async def submit(self, request: SubmitRequest) -> list[int] | None:
        """Takes all its sequences or none, and gives their DP ranks; or None, if they exceed `pool_tokens` by now."""

    def abort(self, command: AbortSequences) -> None:
        """Each gets only its `Finished` after this."""

    async def admin(self, command: Admin[R]) -> R: ...

    def record(self, observation: Observation) -> None: ...

    def status(self) -> ModelStatus: ...
