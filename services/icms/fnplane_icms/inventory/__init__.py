"""Stored clusters, with their GPU ledgers and heartbeats. Other features build on them."""
