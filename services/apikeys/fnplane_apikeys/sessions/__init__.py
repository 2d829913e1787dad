"""Tracks which console sessions are live. The console has no store of its own, so its replicas ask this service."""
