"""Builds the Kubernetes objects of instances: pods, worker containers, volumes and network policies."""
