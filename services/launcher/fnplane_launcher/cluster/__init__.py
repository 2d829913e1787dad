"""Starts the processes that run on a cluster: the agent, the Kubernetes operator, and helpers in pods."""
