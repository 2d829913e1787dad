"""Runs instances that are Helm charts. Each has its own namespace, and a function also has a worker pod."""
