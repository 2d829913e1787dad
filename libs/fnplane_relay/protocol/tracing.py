"""Trace spans for sampled calls. An unsampled call creates no span, and its trace headers pass through unchanged."""

import os
import random
import re
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from opentelemetry import propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from fnplane_relay.protocol.frames import Headers, RequestStart

CLIENT, SERVER = SpanKind.CLIENT, SpanKind.SERVER

_tracer = trace.get_tracer("fnplane")

_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f]{2}(-.*)?")
_MAX_UNSENT_SPANS = 4096


def is_exported() -> bool:
    """Return whether this process has an OpenTelemetry tracer provider configured."""
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def trace_context(span: Span) -> dict[str, str]:
    """Return the headers, such as `traceparent`, that continue a trace from this span."""
    carrier: dict[str, str] = {}
    propagate.inject(carrier, trace.set_span_in_context(span))
    return carrier


def start_span(name: str, parent: Mapping[str, str], headers: Headers, kind: SpanKind) -> tuple[Span, Headers]:
    """Start a trace span, and return it together with a copy of `headers` that carries its trace context.

    The service that receives those headers can then continue the trace.
    """
    span = _tracer.start_span(name, propagate.extract(parent), kind)
    trace_headers = {name.encode(): value.encode() for name, value in trace_context(span).items()}
    return span, [*(header for header in headers if header[0] not in trace_headers), *trace_headers.items()]


def end_span(span: Span, status: int) -> None:
    """End a span with the HTTP status of the response. A status of 0 means that there was no response."""
    if status:
        span.set_attribute("http.response.status_code", status)
    if not 0 < status < 500:
        span.set_status(StatusCode.ERROR)
    span.end()


@dataclass(slots=True, eq=False)
class OwnerSpan:
    """A trace span of one call, for the tracing backend of the account that owns the function.

    It is not created with the OpenTelemetry SDK, because the SDK's spans go to the backend of whoever runs fnplane.
    """

    name: str
    trace_id: bytes
    parent_id: bytes
    id: bytes
    attributes: dict[str, str | int]
    started_ns: int
    outbox: deque["OwnerSpan"]
    ended_ns: int = 0
    failed: bool = False

    def end(self, status: int, *, completed: bool) -> None:
        """End a call's trace span, and queue it for export.

        `status` is the HTTP status of the call's response, or 0 if there was no response. `completed` says whether the
        response ended successfully.
        """
        if status:
            self.attributes["http.response.status_code"] = status
        self.ended_ns, self.failed = time.time_ns(), not (completed and status < 500)
        self.outbox.append(self)


class OwnerSpanSampler:
    """Chooses which calls are traced for the account that owns the function.

    Calls are chosen at random, at the ratio that the owner configured. The sampling flag in a caller's `traceparent`
    header is ignored. If it were obeyed, a caller from another account could have every call traced, and so raise the
    owner's bill for storing traces.
    """

    def __init__(self, ratio: float) -> None:
        self.ended: deque[OwnerSpan] = deque(maxlen=_MAX_UNSENT_SPANS)
        self._ratio = ratio

    def start_span(self, request: RequestStart) -> OwnerSpan | None:
        """Start a span and return it, or return None if the call is not chosen for tracing.

        The request's `traceparent` header is replaced, so that the function's own spans become children of this one.
        """
        if random.random() >= self._ratio:
            return None
        parent = _TRACEPARENT.fullmatch(next((value for name, value in request.headers if name == b"traceparent"), b""))
        trace_id, parent_id = (
            (bytes.fromhex(it.decode()) for it in parent.group(1, 2)) if parent else (os.urandom(16), b"")
        )
        attributes: dict[str, str | int] = {
            "faas.invocation_id": request.request_id,
            "http.request.method": request.method[:32],
            "url.path": request.target.partition(b"?")[0][:256].decode("latin-1"),
        }
        span = OwnerSpan("call function", trace_id, parent_id, os.urandom(8), attributes, time.time_ns(), self.ended)
        replaced = (b"traceparent",) if parent else (b"traceparent", b"tracestate")
        traceparent = (b"traceparent", f"00-{trace_id.hex()}-{span.id.hex()}-01".encode())
        request.headers = [*(header for header in request.headers if header[0] not in replaced), traceparent]
        return span
