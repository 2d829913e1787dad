"""Spans for sampled calls. Any other call makes none, and its trace headers pass through as they came."""

from collections.abc import Mapping

from opentelemetry import propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from fnplane_relay.frames import Headers

CLIENT, SERVER = SpanKind.CLIENT, SpanKind.SERVER

_tracer = trace.get_tracer("fnplane")


def is_exported() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def context_of(span: Span) -> dict[str, str]:
    carrier: dict[str, str] = {}
    propagate.inject(carrier, trace.set_span_in_context(span))
    return carrier


def begin(name: str, parent: Mapping[str, str], headers: Headers, kind: SpanKind) -> tuple[Span, Headers]:
    """A span, and the headers with which the next hop continues from it."""
    span = _tracer.start_span(name, propagate.extract(parent), kind)
    ours = {name.encode(): value.encode() for name, value in context_of(span).items()}
    return span, [*(header for header in headers if header[0] not in ours), *ours.items()]


def end(span: Span, status: int) -> None:
    """A status of 0 means that there was no answer."""
    if status:
        span.set_attribute("http.response.status_code", status)
    if not 0 < status < 500:
        span.set_status(StatusCode.ERROR)
    span.end()
