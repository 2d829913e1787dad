"""The Kubernetes runtime: a pod for each instance, with the worker as its sidecar."""
