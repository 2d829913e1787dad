"""Manages telemetries: the OTLP endpoints to which an account's functions and tasks send logs, metrics and traces."""
