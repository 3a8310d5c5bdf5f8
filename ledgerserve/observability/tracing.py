"""A prompt's record as OpenTelemetry spans, with SGLang's names. They are made at its end, and sent by a thread."""

import itertools
import os
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ledgerserve.config.observability import collector_of
from ledgerserve.config.settings import Config
from ledgerserve.observability.records import MOST_STEPS, Record, Timeline
from ledgerserve.protocol.version import VERSION

EXPORT_DELAY_MS = 200
MOST_WAITING_SPANS = 8192
CLOSE_TIMEOUT_S = 1.0


class _Stage(NamedTuple):
    name: str
    start_s: float
    end_s: float
    parts: tuple[str, list[float]] = ("", [])  # The name of its steps, and the times between which they lie.


class Tracer:
    def __init__(self, config: Config) -> None:
        self._model = config.model_name
        name = config.otlp_service_name or os.environ.get("OTEL_SERVICE_NAME") or "ledgerserve"
        about = {"service.name": name, "service.version": VERSION, "ledgerserve.side": config.disaggregation_mode}
        # Not the global provider, which belongs to the program that embeds us, and would make FastAPI trace too.
        self._provider = TracerProvider(resource=Resource.create(about), shutdown_on_exit=False)
        exporter = _exporter(*collector_of(config))
        self._provider.add_span_processor(BatchSpanProcessor(exporter, MOST_WAITING_SPANS, EXPORT_DELAY_MS))
        self._tracer = self._provider.get_tracer("ledgerserve", VERSION)

    def close(self) -> None:
        """The last spans get a moment. A collector that does not answer must not hold up the exit."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(CLOSE_TIMEOUT_S)

    def trace(self, record: Record, level: int) -> None:
        offset_ns = time.time_ns() - time.monotonic_ns()

        def span(name: str, parent: Span, start_s: float, end_s: float, **attributes: Any) -> Span:
            context, start_ns = set_span_in_context(parent), round(start_s * 1e9) + offset_ns
            made = self._tracer.start_span(name, context, attributes=attributes, start_time=start_ns)
            made.end(round(end_s * 1e9) + offset_ns)
            return made

        start_ns = round(record.arrived_s * 1e9) + offset_ns
        root = self._tracer.start_span("llm_request", _parent(record), SpanKind.SERVER, start_time=start_ns)
        if not root.is_recording():
            return
        root.set_attributes(self._attributes(record))
        if record.error is not None:
            root.set_status(StatusCode.ERROR, record.error)
        span("tokenize", root, record.began_s, record.submitted_s)
        if level >= 2 and record.accepted_s is not None:
            span("request_process", root, record.submitted_s, record.accepted_s)
        for choice, timeline in enumerate(record.timelines):
            where = {"dp_rank": timeline.started.dp_rank} if timeline.started else {}
            for name, start_s, end_s, (part, times_s) in _stages(record, timeline):
                stage = span(name, root, start_s, end_s, choice=choice, **where)
                for step in itertools.pairwise(times_s) if level >= 3 and choice == 0 else ():
                    span(part, stage, *step)
        root.end(round(max(one.ended_s for one in record.timelines) * 1e9) + offset_ns)

    def _attributes(self, record: Record) -> dict[str, Any]:
        sequence, sampling = record.sequence, record.sequence.sampling
        request: dict[str, Any] = {"id": record.rid}
        if sequence.pool is None:
            request |= {"max_tokens": sequence.max_new_tokens, "n": record.choices}
            request |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        response = {"model": self._model, "finish_reasons": [end.reason for end in record.ends]}
        groups = {"request": request, "response": response, "usage": record.usage, "latency": record.latencies_s}
        found = {f"gen_ai.{group}.{name}": value for group, values in groups.items() for name, value in values.items()}
        found["ledgerserve.retractions"] = sum(end.retractions for end in record.ends)
        if record.adapter:
            found["ledgerserve.adapter"] = record.adapter
        if record.http:
            found["http.request.header.x-request-id"] = [record.http.request_id]
        return found


def _parent(record: Record) -> Context:
    """Empty for headers that are missing or malformed, and then a new trace begins."""
    headers = {name: record.http.header(name) for name in ("traceparent", "tracestate")} if record.http else {}
    return TraceContextTextMapPropagator().extract({name: value for name, value in headers.items() if value})


def _stages(record: Record, timeline: Timeline) -> Iterator[_Stage]:
    admitted_s, prefilled_s, chunks = timeline.admitted_s, timeline.prefilled_s, timeline.chunk_ends_s
    yield _Stage("prefill_waiting", record.submitted_s, admitted_s or timeline.ended_s)
    if admitted_s is None:
        return
    last = [prefilled_s] if 0 < len(chunks) < MOST_STEPS else []
    yield _Stage("prefill_forward", admitted_s, prefilled_s, ("chunked_prefill", [admitted_s, *chunks, *last]))
    if timeline.output:
        yield _Stage("decode_forward", prefilled_s, timeline.ended_s, ("decode_loop", timeline.token_times_s))


def _exporter(protocol: str, url: str | None) -> SpanExporter:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(url)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(url)
