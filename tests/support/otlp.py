"""A fake OTLP collector, and helpers that register telemetry endpoints through the API."""

import gzip
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.plane import ok

TELEMETRIES = "/v2/nvcf/telemetries"
REQUESTS = {
    "logs": ExportLogsServiceRequest,
    "metrics": ExportMetricsServiceRequest,
    "traces": ExportTraceServiceRequest,
}


def telemetry(endpoint="https://otel.example", value="t0ken", **fields):
    """Return the request body that registers a telemetry endpoint."""
    body = {"endpoint": endpoint, "protocol": "HTTP", "provider": "OTEL_COLLECTOR", "types": list(REQUESTS)}
    return body | {"secret": {"name": f"otel-{uuid4().hex[:8]}", "value": value}} | fields


def add_telemetry(plane, *args, headers=None, **fields):
    return ok(plane.http.post(TELEMETRIES, json=telemetry(*args, **fields), headers=headers))["telemetry"]


def telemetry_refs(telemetry, *signals):
    """Return a `telemetries` field that makes a function or a task export to this telemetry endpoint.

    `signals` selects among logs, metrics and traces. By default, all three are exported.
    """
    return {f"{signal}TelemetryId": telemetry["telemetryId"] for signal in signals or REQUESTS}


def attributes(holder):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in holder.attributes}


@dataclass
class Export:
    signal: str
    headers: dict
    message: object


class OtlpSink(ThreadingHTTPServer):
    """An OTLP/HTTP server that stores the exports that it accepts.

    The constructor opens the port and sets `url`. Requests are served only inside a `with` block.

    A test can replace `answer`, a callback that takes the request handler and returns whether to accept the export. If
    it returns false, the only response is whatever the callback itself sent with the handler's `reply()`.
    """

    def __init__(self, address="127.0.0.1", port=0, tls=None):
        super().__init__((address, port), _Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.url = f"{'https' if tls else 'http'}://{address}:{self.server_port}"
        self.exports, self.connections, self.requests = [], 0, 0
        self.answer = lambda handler: True
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def server_bind(self):
        """Bind the socket without the base class's DNS lookup of the server's name."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def verify_request(self, *_):
        self.connections += 1
        return True

    def keep(self, signal, headers, body):
        self.exports.append(Export(signal, headers, REQUESTS[signal].FromString(body)))

    def lines(self, of=None):
        return [it.body.string_value for group in self._groups("logs", of) for it in group.scope_logs[0].log_records]

    def spans(self, of=None):
        return [span for group in self._groups("traces", of) for span in group.scope_spans[0].spans]

    def metrics(self, of=None):
        """Return the most recently exported version of each metric, by name."""
        return {it.name: it for group in self._groups("metrics", of) for it in group.scope_metrics[0].metrics}

    def response_count(self, of=None):
        counter = self.metrics(of).get("nvcf_worker_service_response")
        return counter and counter.sum.data_points[0].as_double

    def _groups(self, signal, of):
        """Return the received OTLP data of one signal (logs, metrics or traces), as one message for each resource.

        If `of` is a function or a task, return only the data that came from it.
        """
        field = {"traces": "resource_spans"}.get(signal, f"resource_{signal}")
        groups = (group for it in list(self.exports) if it.signal == signal for group in getattr(it.message, field))
        return [group for group in groups if of is None or of.id in attributes(group.resource).values()]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_POST(self):
        body = gzip.decompress(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests += 1
        if self.server.answer(self):
            self.server.keep(self.path.rpartition("/v1/")[2], dict(self.headers), body)
            self.reply(200)

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
