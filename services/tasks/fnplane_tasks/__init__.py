"""Batch tasks: workloads that run once, to their end."""
