"""Exports an instance's logs, metrics and traces to the OpenTelemetry (OTLP) endpoints of its account."""
