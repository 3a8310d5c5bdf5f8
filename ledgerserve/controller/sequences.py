"""The open sequences of one model: it bounds their queue, counts them in the metrics, and passes their events on."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ledgerserve.config.settings import Config
from ledgerserve.controller.metrics import Metrics
from ledgerserve.protocol.errors import UnavailableError
from ledgerserve.protocol.messages import Chunked, Event, Finished, Report, SequenceRequest, Started, Token

RETRY_AFTER_S = 1


@dataclass(slots=True)
class Sink:
    """Where the events of a request's sequences go."""

    hear: Callable[[int, Event], None] = lambda index, event: None
    on_end: Callable[[], None] = lambda: None  # Of each sequence, just before its `Finished` is heard.


@dataclass(slots=True)
class _Open:
    """An aborted one stays until its `Finished`."""

    sink: Sink
    index: int
    streaming: bool
    prompt_tokens: int
    submitted_at: float
    last_token_at: float
    queued: bool
    output_tokens: int = 0
    weight_version: str | None = None  # Of its last token.
    aborted: bool = False
    complete: bool = False
    dp_rank: int = 0
    admitted_at: float | None = None
    chunk_ended_at: float | None = None
    prefilled_at: float | None = None


class OpenSequences:
    """It does not know which rank has a sequence, or that one has moved."""

    def __init__(self, config: Config, metrics: Metrics) -> None:
        self._config, self._metrics = config, metrics
        self._open: dict[int, _Open] = {}
        self.queued = self._queued_tokens = 0
        self.weight_version = config.weight_version

    def __len__(self) -> int:
        return len(self._open)

    def enter_queue(self, sequences: Sequence[SequenceRequest]) -> None:
        config, tokens = self._config, sum(len(sequence.tokens) for sequence in sequences)
        full = None
        if self.queued + len(sequences) > config.max_queued_requests:
            full = f"{self.queued} requests are waiting (--max-queued-requests {config.max_queued_requests})"
        elif self._queued_tokens + tokens > config.max_queued_tokens:
            full = f"{self._queued_tokens} tokens are waiting (--max-queued-tokens {config.max_queued_tokens})"
        # An empty queue takes any request: refusing one that is larger than the bound would invite retries for ever.
        if full and self.queued:
            self._metrics.refused.inc()
            raise UnavailableError(f"The request queue is full: {full}. Try again shortly.", RETRY_AFTER_S)
        self.queued += len(sequences)
        self._queued_tokens += tokens

    @contextmanager
    def queue_place(self, sequences: Sequence[SequenceRequest]) -> Iterator[None]:
        """Counts them against the queue's bound while they wait to be submitted."""
        self.enter_queue(sequences)
        try:
            yield
        finally:
            self.queued -= len(sequences)
            self._queued_tokens -= sum(len(sequence.tokens) for sequence in sequences)

    def add(
        self, ids: list[int], sequences: Sequence[SequenceRequest], sink: Sink, *, streaming: bool, queued: bool
    ) -> None:
        """`queued` says that they have entered the queue."""
        now = time.monotonic()
        for index, (id, sequence) in enumerate(zip(ids, sequences, strict=True)):
            self._open[id] = _Open(sink, index, streaming, len(sequence.tokens), now, now, queued)

    def abort(self, id: int, *, complete: bool) -> bool:
        """False if it has ended, or has been aborted before."""
        sequence = self._open.get(id)
        if sequence is None or sequence.aborted:
            return False
        sequence.aborted, sequence.complete = True, complete
        return True

    def hear(self, report: Report, events: list[Event]) -> None:
        metrics, now, first_tokens, version = self._metrics, time.monotonic(), 0, self.weight_version
        last_token_times = list[float]()
        for event in events:
            sequence = self._open[event.id]
            if isinstance(event, Token) and not sequence.aborted:
                if sequence.output_tokens:
                    last_token_times.append(sequence.last_token_at)
                else:
                    metrics.count_first_token(now - sequence.last_token_at, streaming=sequence.streaming)
                    self._end_prefill(sequence, now)
                    first_tokens += 1
                if sequence.weight_version is not version:
                    sequence.weight_version = event.weight_version = version
                sequence.last_token_at = now
                sequence.output_tokens += 1
            elif isinstance(event, Finished):
                self.finish(event, now)
                continue
            elif isinstance(event, Started):
                self._leave_queue(sequence)
                sequence.dp_rank, sequence.admitted_at = event.dp_rank, now
                metrics.count_admission(event.dp_rank, now - sequence.submitted_at, sequence.prompt_tokens, event)
            elif isinstance(event, Chunked) and not sequence.output_tokens:
                self._end_chunk(sequence, now)
            if not sequence.aborted:
                sequence.sink.hear(sequence.index, event)
        if last_token_times:
            metrics.count_gaps(now, last_token_times)
        metrics.count_step(report, now, first_tokens + len(last_token_times))

    def finish(self, event: Finished, now: float) -> None:
        sequence = self._open.pop(event.id)
        prompt_tokens = 0 if sequence.queued else sequence.prompt_tokens
        if sequence.queued and sequence.aborted and event.reason == "error":
            event = Finished(event.id, "abort")  # Aborted while it waited for a larger pool, which it never got.
        self._leave_queue(sequence)
        took_s = now - sequence.submitted_at
        self._metrics.count_end(took_s, prompt_tokens, sequence.output_tokens, streaming=sequence.streaming)
        if sequence.admitted_at is not None:
            self._metrics.count_output(sequence.output_tokens, event.retractions)
        if sequence.prefilled_at is not None:
            self._metrics.count_stage(sequence.dp_rank, "decode_forward", now - sequence.prefilled_at)
        elif event.reason == "length":  # It wanted no output.
            self._end_prefill(sequence, now)
        if event.reason == "error":
            self._metrics.failed.inc()
        elif event.reason == "abort" and not sequence.complete:
            self._metrics.aborted.inc()
        if sequence.aborted and event.reason in ("stop", "length"):
            # It ended by itself before the abort arrived, but its last tokens were withheld.
            event = Finished(event.id, "abort", event.retractions, acceptance=event.acceptance)
        sequence.sink.on_end()
        sequence.sink.hear(sequence.index, event)

    def fail_all(self, reason: str) -> None:
        for id in list(self._open):
            self.finish(Finished(id, "error", message=reason), time.monotonic())

    def _end_chunk(self, sequence: _Open, now: float) -> None:
        began_at, sequence.chunk_ended_at = sequence.chunk_ended_at or sequence.admitted_at or now, now
        self._metrics.count_stage(sequence.dp_rank, "chunked_prefill", now - began_at)

    def _end_prefill(self, sequence: _Open, now: float) -> None:
        sequence.prefilled_at = now
        self._metrics.count_stage(sequence.dp_rank, "prefill_forward", now - (sequence.admitted_at or now))
        if sequence.chunk_ended_at is not None:
            self._end_chunk(sequence, now)

    def _leave_queue(self, sequence: _Open) -> None:
        if sequence.queued:
            sequence.queued = False
            self.queued -= 1
            self._queued_tokens -= sequence.prompt_tokens
