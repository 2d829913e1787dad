"""Serves the logs of a function's instances."""
