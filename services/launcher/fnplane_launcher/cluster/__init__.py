"""Registers a cluster, and starts the processes that run on it: the agent, the operator and pod helpers."""
