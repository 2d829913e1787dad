"""Starts the processes that run on a cluster: the agent, the operator and pod helpers."""
