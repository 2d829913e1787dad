"""The OTLP endpoints to which an account's functions and tasks send their logs, metrics and traces."""
