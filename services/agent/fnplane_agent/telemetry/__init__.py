"""Exports an instance's logs, metrics and traces to its owner's OTLP endpoints."""
