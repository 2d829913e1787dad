"""Instances that are Helm charts: a namespace of objects each, and for a function a worker that calls into it."""
