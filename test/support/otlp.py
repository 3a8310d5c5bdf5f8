"""A receiver of traces, on OTLP's own protobufs, over gRPC and HTTP."""

import http.server
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from support.server import wait_until


def _value(held):
    value = getattr(held, held.WhichOneof("value"))
    return list(map(_value, value.values)) if held.HasField("array_value") else value


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.spans, receiver = [], self

        class Posts(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.Export(messages.ExportTraceServiceRequest.FromString(body), None)
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n")

        self._grpc, self._http = grpc.server(ThreadPoolExecutor(1)), http.server.HTTPServer(("127.0.0.1", 0), Posts)
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_address = f"127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self.http_address = f"127.0.0.1:{self._http.server_port}"
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def Export(self, request, context):
        self.spans += [
            SimpleNamespace(
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                state=span.trace_state,
                start_ns=span.start_time_unix_nano,
                end_ns=span.end_time_unix_nano,
                error=span.status.message,
                about={one.key: _value(one.value) for one in (*source.resource.attributes, *span.attributes)},
            )
            for source in request.resource_spans
            for scope in source.scope_spans
            for span in scope.spans
        ]
        return messages.ExportTraceServiceResponse()

    def trace(self, trace_id, prompts=1):
        """A prompt's own span is sent after those of its stages."""

        def whole():
            spans = [span for span in self.spans if span.trace == trace_id]
            return sum(span.name == "llm_request" for span in spans) == prompts and spans

        return wait_until(whole, what="the trace")

    def close(self):
        self._grpc.stop(0).wait()
        self._http.shutdown()
        self._http.server_close()
