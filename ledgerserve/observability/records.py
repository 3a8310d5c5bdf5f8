"""What is known of one prompt that is logged or traced. Times are `time.monotonic`, as its front end heard the news."""

import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from ledgerserve.observability.context import HTTP_CONTEXT, HttpContext
from ledgerserve.protocol.messages import Chunked, Event, Finished, SequenceRequest, Started, Token

MOST_STEPS = 32  # Of one kind, for one sequence: a span costs more than a token does.


@dataclass(slots=True)
class Timeline:
    """Of one sequence."""

    started: Started | None = None
    admitted_s: float | None = None
    chunk_ends_s: list[float] = field(default_factory=list)  # But for the last chunk's.
    token_times_s: list[float] = field(default_factory=list)  # Of its first tokens.
    output: "array[int]" = field(default_factory=lambda: array("i"))
    ended_s: float = 0.0
    finished: Finished | None = None

    def hear(self, event: Event) -> None:
        if isinstance(event, Token):
            self.output.append(event.token)
            if len(self.token_times_s) <= MOST_STEPS:
                self.token_times_s.append(time.monotonic())
        elif isinstance(event, Started):
            self.started, self.admitted_s = event, time.monotonic()
        elif isinstance(event, Chunked):
            if not self.output and len(self.chunk_ends_s) < MOST_STEPS:
                self.chunk_ends_s.append(time.monotonic())
        elif isinstance(event, Finished):
            self.finished, self.ended_s = event, time.monotonic()

    @property
    def prefilled_s(self) -> float:
        return self.token_times_s[0] if self.token_times_s else self.ended_s


@dataclass(slots=True)
class Record:
    rid: str
    text: str | Sequence[str] | None  # None if it came as token ids. A cross-encoder's is a pair.
    sequence: SequenceRequest  # Of its first choice.
    adapter: str | None
    choices: int = 1
    streaming: bool = False
    stops: Sequence[str] = ()
    http: HttpContext | None = field(default_factory=HTTP_CONTEXT.get)
    began_s: float = 0.0  # Then it was tokenized,
    submitted_s: float = 0.0  # then the controller took it.
    accepted_s: float | None = None
    timelines: list[Timeline] = field(default_factory=list)

    @property
    def arrived_s(self) -> float:
        return self.http.began_s if self.http else self.began_s

    @property
    def ends(self) -> list[Finished]:
        return [one.finished for one in self.timelines if one.finished]

    @property
    def error(self) -> str | None:
        return next((end.message for end in self.ends if end.reason == "error"), None)

    @property
    def usage(self) -> dict[str, int]:
        started = self.timelines[0].started
        return {
            "prompt_tokens": len(self.sequence.tokens),
            "completion_tokens": sum(len(one.output) for one in self.timelines),
            "cached_tokens": started.cached_tokens if started else 0,
        }

    @property
    def latencies_s(self) -> dict[str, float]:
        """Of the first choice, but for the whole. A stage that it never reached is left out."""
        first, found = self.timelines[0], {"e2e": max(one.ended_s for one in self.timelines) - self.arrived_s}
        if first.admitted_s is not None:
            found["time_in_queue"] = first.admitted_s - self.submitted_s
            found["time_in_model_prefill"] = first.prefilled_s - first.admitted_s
        if first.output:
            found["time_to_first_token"] = first.prefilled_s - self.arrived_s
            found["time_in_model_decode"] = first.ended_s - first.prefilled_s
        return found
