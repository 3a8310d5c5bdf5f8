"""What the front end and a scheduler say to each other. A sequence is one choice of one prompt."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from ledgerserve.protocol.sampling import Logprobs, Sampling

PauseMode = Literal["abort", "retract", "in_place"]
FinishReason = Literal["stop", "length", "abort", "error"]


class Work(msgspec.Struct, kw_only=True, gc=False):
    """One sequence to generate."""

    tokens: Sequence[int]
    max_new_tokens: int  # 0 computes the prompt and samples nothing.
    sampling: Sampling = Sampling()
    score_from: int | None = None  # Prompt tokens from this position (at least 1) on get logprobs.
    cache_salt: str = ""
    priority: int = 0


class Submit(msgspec.Struct, tag=True):
    id: int
    work: Work


class Abort(msgspec.Struct, tag=True):
    """Ends a sequence. One that has already ended is left alone."""

    id: int
    error: str | None = None  # If given, the sequence ends as failed.


class Flush(msgspec.Struct, tag=True):
    """Empties the prefix cache. Refused while any sequence holds pages, or waits outside a pause."""

    ticket: int


class Pause(msgspec.Struct, tag=True):
    """Stops planning steps. Answered once no step is in flight."""

    ticket: int
    mode: PauseMode


class Resume(msgspec.Struct, tag=True):
    ticket: int


Command = Submit | Abort | Flush | Pause | Resume


class Started(msgspec.Struct, tag=0, array_like=True, gc=False):
    """The sequence was admitted for the first time."""

    id: int
    cached_tokens: int


class PromptScores(msgspec.Struct, tag=1, array_like=True, gc=False):
    """Logprobs of the next prompt tokens. All of them come before the first `Token`, each once."""

    id: int
    logprobs: list[Logprobs]


class Token(msgspec.Struct, tag=2, array_like=True, gc=False):
    id: int
    token: int
    logprobs: Logprobs | None = None


class Finished(msgspec.Struct, tag=3, array_like=True, gc=False):
    """Every sequence's last event, sent once. With "stop", the `Token` just before it was the stop token."""

    id: int
    reason: FinishReason
    retractions: int = 0
    message: str = ""


Event = Started | PromptScores | Token | Finished


class Answer(msgspec.Struct, gc=False):
    """The reply to the command that carried `ticket`."""

    ticket: int
    refusal: str | None = None


class PoolBooks(msgspec.Struct, gc=False):
    """capacity = free + cached + held, and committed <= free + cached."""

    capacity: int
    free: int
    cached: int
    held: int
    committed: int


class Books(msgspec.Struct, gc=False):
    """One rank of `GET /ledger`. The `kv` pool is counted in tokens."""

    dp_rank: int
    running: int
    waiting: int
    retractions: int
    pools: dict[str, PoolBooks]
    waiting_for: str | None  # Why the head of the queue was not admitted.


class Report(msgspec.Struct, tag=True, gc=False):
    """What one turn of the step loop did."""

    events: list[Event]
    answers: list[Answer]
    books: Books
    steps: int  # Finished since the start: the measure of progress.
    computed_tokens: int  # Since the start.
    waiting_tokens: int
    paused: bool


class WorkerInfo(msgspec.Struct, kw_only=True):
    """What a worker settled on when it loaded the model."""

    device: str
    kernel_backend: str
    kernel_detail: str  # For people, such as "avx2, 8 threads".
    deterministic: bool
    dtype: str
    kv_cache_dtype: str
    weight_bytes: int
    kv_bytes_per_token: int
    kv_pages: int
    state_bytes: int = 0  # Of one slot.
    state_slots: int = 0
    attention_backend: str | None = None
    steps_in_flight: int = 1  # 2 if `launch` returns while the step runs.
    warnings: list[str] = []


class Loading(msgspec.Struct, tag=True):
    done_bytes: int
    total_bytes: int


class Ready(msgspec.Struct, tag=True):
    worker: WorkerInfo
    books: Books


class Refused(msgspec.Struct, tag=True):
    """The scheduler cannot start, for a reason that the user can mend."""

    message: str


Notice = Loading | Ready | Refused | Report
