"""Runs instances that are Helm charts, each in a Kubernetes namespace of its own.

For a function, the agent also creates a worker pod, which relays calls to the chart's Service.
"""
