"""Configures a process's own logging and tracing."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from opentelemetry import trace
from pythonjsonlogger.json import JsonFormatter

from fnplane_core.settings import Settings


class TelemetrySettings(Settings):
    """The settings of a process's own logs."""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest level of fnplane's messages to log. Logs go to standard error."""
    log_format: Literal["json", "text"] = "json"
    """The format of log lines: `json` or `text`. `fnplane up` uses `text` by default."""


@contextmanager
def telemetry(name: str, settings: TelemetrySettings) -> Iterator[None]:
    """Log to standard error during the block, and export spans if the `OTEL_*` variables name an endpoint."""
    _configure_logs(name, settings)
    if not (os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        yield
        return
    # Imported late, as the SDK costs memory and start-up time and most installations do not use it.
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=Resource.create({"service.name": os.getenv("OTEL_SERVICE_NAME", name)}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


def _configure_logs(name: str, settings: TelemetrySettings) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        renamed = {"levelname": "level", "name": "logger"}
        handler.setFormatter(
            JsonFormatter([*renamed, "message"], rename_fields=renamed, static_fields={"service": name}, timestamp=True)
        )
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S"))
    # Libraries stay at WARNING, because at lower levels some of them log addresses and credentials.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("cassandra").setLevel(logging.CRITICAL)  # It logs a traceback for every failed connection.
    # This includes packages that are not imported yet. `pkgutil` would also open every other package's directory.
    for package in (path for directory in sys.path for path in Path(directory).glob("fnplane*")):
        logging.getLogger(package.name).setLevel(settings.log_level.upper())
