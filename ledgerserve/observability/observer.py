"""Follows a front end's requests for the request log and for traces. While both are off, nothing here runs."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

from ledgerserve.config.settings import Config
from ledgerserve.observability.records import Record, Timeline
from ledgerserve.observability.request_log import RequestLog
from ledgerserve.protocol.control import LogSettings
from ledgerserve.protocol.errors import LedgerserveError
from ledgerserve.protocol.messages import Event, Finished

if TYPE_CHECKING:
    from ledgerserve.observability.tracing import Tracer


class Observer:
    def __init__(self, config: Config, decode: Callable[[Sequence[int]], str], number: int) -> None:
        """`number` is the front end's, and names its log files."""
        self.log = RequestLog(config, decode, number)
        self.tracer: Tracer | None = None
        if config.enable_trace:
            from ledgerserve.observability import tracing  # It needs the extra.

            self.tracer = tracing.Tracer(config)

    def close(self) -> None:
        if self.tracer:
            self.tracer.close()


class Watch:
    """Of one request, under the settings that it arrived to. A prompt is reported when its last choice has ended."""

    def __init__(self, observer: Observer, settings: LogSettings, records: Sequence[Record], began_s: float) -> None:
        """The request has been tokenized since `began_s`, and is about to be submitted."""
        self._observer, self._settings, self._records, now_s = observer, settings, records, time.monotonic()
        for record in records:
            record.began_s, record.submitted_s = began_s, now_s
            record.timelines = [Timeline() for _ in range(record.choices)]
            if settings.log_requests:
                observer.log.received(record, settings)
        self._sequences = [(record, timeline) for record in records for timeline in record.timelines]

    def hear(self, index: int, event: Event) -> None:
        record, timeline = self._sequences[index]
        if timeline.finished is None:
            timeline.hear(event)
            if isinstance(event, Finished) and len(record.ends) == record.choices:
                self._report(record)

    async def submitted(self, submitting: Awaitable[list[int] | None]) -> list[int] | None:
        """Awaits the controller's answer. Sequences that it does not take end here."""
        ranks = None
        try:
            ranks = await submitting
        except LedgerserveError as refusal:
            self.end_all(Finished(0, "error", message=str(refusal)))
            raise
        finally:
            if not ranks:
                self.end_all()
        for record in self._records:
            record.accepted_s = time.monotonic()
        return ranks

    def end_all(self, end: Finished | None = None) -> None:
        """Those of which nothing more will be heard."""
        for index in range(len(self._sequences)):
            self.hear(index, end or Finished(0, "abort"))

    def _report(self, record: Record) -> None:
        if self._settings.log_requests:
            self._observer.log.finished(record, self._settings)
        if self._settings.trace_level and self._observer.tracer:
            self._observer.tracer.trace(record, self._settings.trace_level)
