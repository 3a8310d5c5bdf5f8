"""What the controller and a scheduler say to each other. A sequence is one choice of one prompt."""

from collections.abc import Sequence
from typing import Literal, Protocol

import msgspec

from ledgerserve.protocol.adapters import AdapterRef
from ledgerserve.protocol.copies import CopyDone, CopyKind, KvTransfer
from ledgerserve.protocol.groups import Exchange, PoolSizes, Window
from ledgerserve.protocol.inputs import Image, Inputs
from ledgerserve.protocol.kv_events import KvEvent
from ledgerserve.protocol.maintenance import Job, Outcome
from ledgerserve.protocol.packing import Packed
from ledgerserve.protocol.phase import Layout, PhaseStats
from ledgerserve.protocol.sampling import ExpertChoices, Logprobs, Pool, Sampling
from ledgerserve.protocol.step import TowerShape

PauseMode = Literal["abort", "retract", "in_place"]
FinishReason = Literal["stop", "length", "abort", "error"]
BlockReason = Literal["grammar", "peer"]  # Its grammar is being compiled; decode has not asked for its prompt.
PoolName = Literal["kv", "window", "state"]  # By group.
WaitReason = (
    BlockReason | PoolName | Literal["slots", "adapter", "prefix", "kv_release", "compute", "maintenance", "pause"]
)


class SequenceRequest(msgspec.Struct, kw_only=True, gc=False):
    """One sequence to sample, score or pool."""

    tokens: Sequence[int]
    max_new_tokens: int  # 0 computes the prompt and samples nothing.
    sampling: Sampling = Sampling()
    score_from: int | None = None  # Prompt tokens from this position (at least 1) on get logprobs.
    pool: Pool | None = None  # Takes the place of the three above, on a model that pools. `max_new_tokens` is 0.
    cache_salt: str = ""
    images: tuple[Image, ...] = ()
    adapter: AdapterRef | None = None
    priority: int = 0
    in_bulk: bool = False  # It is one of many inputs, and lets other requests of its priority go first.
    kv_transfer: KvTransfer | None = None
    dp_rank: int | None = None  # Pins it to a rank.
    moved: bool = False  # It comes from a replica that failed. It has waited there, so it goes first,
    output: tuple[int, ...] = ()  # and resumes after what it was given there.
    packed: Packed | None = None  # Only on its way to another process.

    @property
    def is_whole(self) -> bool:
        return self.pool is not None and self.pool.whole

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.tokens, self.cache_salt, self.images, self.adapter)


class Submit(msgspec.Struct, tag=True):
    id: int
    sequence: SequenceRequest


class Unblock(msgspec.Struct, tag=True):
    """Lifts one reason for which a sequence is blocked. One that has already ended is left alone."""

    id: int
    reason: BlockReason
    kv_transfer: KvTransfer | None = None  # For "peer": what decode has asked for.


class Abort(msgspec.Struct, tag=True):
    """Ends a sequence. One that has already ended is left alone."""

    id: int
    error: str | None = None  # If given, the sequence ends as failed.
    status: int = 500  # Of that error.


class ForgetAdapter(msgspec.Struct, tag=True):
    """It was unloaded, so it loses its pin and, unless a sequence still holds that, its slot."""

    digest: bytes


class Poll(msgspec.Struct, tag=True):
    """Asks for a report, which renews the scheduler's excuses."""


class Flush(msgspec.Struct, tag=True):
    """Empties the prefix cache. Refused while any sequence holds pages, or waits outside a pause."""

    ticket: int


class Pause(msgspec.Struct, tag=True):
    """Stops planning steps. Answered once no step is in flight."""

    ticket: int
    mode: PauseMode


class Resume(msgspec.Struct, tag=True):
    ticket: int


class Resize(msgspec.Struct, tag=True):
    """Gives the pools these sizes. Refused, with nothing changed, below the floor."""

    ticket: int
    sizes: PoolSizes


class Maintain(msgspec.Struct, tag=True):
    """Has the workers do a job. With `discard`, its success retracts all running sequences and empties the cache."""

    ticket: int
    job: Job
    discard: bool = False


class ForceLayout(msgspec.Struct, tag=True):
    """Answered once the ranks have it."""

    ticket: int
    layout: Layout


Question = Flush | Pause | Resume | Resize | Maintain | ForceLayout  # Each gets an `Answer`.
Command = Submit | Unblock | Abort | CopyDone | ForgetAdapter | Poll | Question


class Started(msgspec.Struct, tag=0, array_like=True, gc=False):
    """The sequence was admitted for the first time, and has all of its prefix that could be had."""

    id: int
    cached_tokens: int
    from_host: int = 0  # These two are parts of `cached_tokens`.
    from_storage: int = 0
    dp_rank: int = 0  # Not the rank that it was submitted to, if that one failed first.


class Chunked(msgspec.Struct, tag=8, array_like=True, gc=False):
    """A step has computed a chunk of its prompt, and more remain."""

    id: int


class PromptScores(msgspec.Struct, tag=1, array_like=True, gc=False):
    """Logprobs of the next prompt tokens. All of them come before the first `Token`, each once."""

    id: int
    logprobs: list[Logprobs]


class Token(msgspec.Struct, tag=2, array_like=True, gc=False):
    id: int
    token: int
    logprobs: Logprobs | None = None
    weight_version: str | None = None  # The controller puts it on the first token of each version.


class Acceptance(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Counts the rows that verified proposals."""

    rows: int = 0
    proposed: int = 0
    accepted: int = 0

    def plus(self, proposed: int, accepted: int) -> "Acceptance":
        return Acceptance(self.rows + 1, self.proposed + proposed, self.accepted + accepted)


class Finished(msgspec.Struct, tag=3, array_like=True, gc=False):
    """Every sequence's last event, sent once. With "stop", the `Token` just before it was the stop token."""

    id: int
    reason: FinishReason
    retractions: int = 0
    message: str = ""
    acceptance: Acceptance = Acceptance()
    status: int = 500  # Of an error.


class Pooled(msgspec.Struct, tag=4, array_like=True, gc=False):
    """What a `Pool` asked for, just before the sequence ends with "length"."""

    id: int
    values: bytes  # As float32.


class Routed(msgspec.Struct, tag=9, array_like=True, gc=False):
    """It comes before the `Token` that its last position predicts."""

    id: int
    choices: ExpertChoices


Event = Started | Chunked | PromptScores | Routed | Token | Pooled | Finished


class Unblocker(Protocol):
    """Does what blocked sequences wait for, and then posts `Unblock`, or an `Abort` with an error, to the mailbox."""

    def begin(self, submit: Submit) -> bool:
        """Hears of every sequence, and says whether it is blocked."""

    def end(self, event: Finished) -> None:
        """Hears of every sequence's end."""


class Floor(msgspec.Struct, gc=False):
    """The pools cannot shrink below `sizes`. The other two say why the KV pool cannot."""

    sizes: PoolSizes
    promised_pages: int  # Held or committed.
    largest_request_pages: int


class Answer(msgspec.Struct, gc=False):
    """The reply to the command that carried `ticket`."""

    ticket: int
    refusal: str | None = None
    outcome: Outcome | None = None  # For `Resize` and `Maintain`, if the workers were asked.


class PoolStats(msgspec.Struct, gc=False):
    """capacity = free + cached + held, and committed <= free + cached."""

    capacity: int
    free: int
    cached: int
    held: int
    committed: int


class Wait(msgspec.Struct, frozen=True, array_like=True, gc=False):
    reason: WaitReason
    numbers: tuple[int, ...] = ()  # For a pool: needed, available and its capacity. For "compute": tokens.


class LedgerStats(msgspec.Struct, gc=False):
    """`waiting` includes the blocked. `adapter` and the pools of states are in slots, and others in tokens."""

    dp_rank: int
    running: int
    waiting: int
    retractions: int
    pools: dict[str, PoolStats]
    wait: Wait | None  # Why the head of the queue was not admitted.


class Report(msgspec.Struct, tag=True, gc=False):
    """What one turn of the step loop did."""

    events: list[Event]
    answers: list[Answer]
    stats: LedgerStats
    floor: Floor
    steps: int  # Finished since the start: the measure of progress.
    computed_tokens: int  # Since the start.
    waiting_tokens: int
    paused: bool
    acceptance: Acceptance = Acceptance()  # Since the start.
    copying: dict[CopyKind, int] = {}  # The copies in flight.
    copied: list[CopyDone] = []  # Those that have ended, unless they were cancelled.
    kv_events: list[KvEvent] = []
    blocked: dict[BlockReason, int] = {}
    failed_bootstraps: int = 0  # Since the last report: sequences that failed while they were blocked on their peer.
    # Only while no step can run: the sequences that are blocked or under a copy, each within its own deadline.
    excused: list[int] = []
    # What the pools were given, at start or by the last `Resize`. Memory may have moved between them since.
    sizes: PoolSizes = PoolSizes(0)
    retracted_tokens: tuple[int, int] = (0, 0)  # Since the start: the prompts and the output of retracted sequences.
    phase: PhaseStats | None = None


class WorkerInfo(msgspec.Struct, kw_only=True):
    """What a worker settled on when it loaded the model."""

    device: str
    kernel_backend: str
    kernel_detail: str  # For people, such as "avx2, 8 threads".
    processor: str = ""  # The instruction set or the GPU's name.
    deterministic: bool
    generates: bool = True
    dtype: str
    kv_cache_dtype: str
    weight_bytes: int
    kv_bytes_per_token: int  # In the KV pool, which the window group is no part of.
    kv_pages: int
    window: Window | None = None
    window_bytes_per_token: int = 0
    window_pages: int = 0
    exchange: Exchange | None = None  # Unless flags fix the sizes of those two pools.
    state_bytes: int = 0  # Of one slot.
    state_slots: int = 0
    attention_backend: str | None = None
    fast_paths: list[str] = []
    failed_fast_paths: dict[str, str] = {}  # Why each was given up.
    chunked_prefill_size: int = 0  # The flag's value, or the back end's default.
    steps_in_flight: int = 1  # 2 if `launch` returns while the step runs.
    stage_layers: list[int] = []  # A pipeline's split, be it only at times one.
    shares: tuple[int, ...] = (1,)  # The shards of each TP rank.
    tower: TowerShape | None = None
    no_tower: str = ""  # Why the model takes no images, if so.
    warnings: list[str] = []

    @property
    def pools(self) -> PoolSizes:
        return PoolSizes(self.kv_pages, self.window_pages, self.state_slots)

    def unit_bytes(self, page_size: int) -> PoolSizes:
        return PoolSizes(page_size * self.kv_bytes_per_token, page_size * self.window_bytes_per_token, self.state_bytes)

    @property
    def has_kv(self) -> bool:
        return bool(self.kv_bytes_per_token or self.window_bytes_per_token)

    def kv_bytes(self, stats: LedgerStats) -> int:
        """What the KV pool and the window pool take when they are full."""
        window = stats.pools["window"].capacity if self.window else 0
        return stats.pools["kv"].capacity * self.kv_bytes_per_token + window * self.window_bytes_per_token


class Loading(msgspec.Struct, tag=True):
    done_bytes: int
    total_bytes: int


class Ready(msgspec.Struct, tag=True):
    worker: WorkerInfo
    report: Report


class Refused(msgspec.Struct, tag=True):
    """The scheduler cannot start, for a reason that the user can mend."""

    message: str


Notice = Loading | Ready | Refused | Report
