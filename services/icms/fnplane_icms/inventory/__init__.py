"""Stores clusters, their heartbeats, and which of their GPUs are used or reserved, for the rest of `icms`."""
