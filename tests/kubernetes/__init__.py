"""The Kubernetes runtime and the operator, on a real cluster. They need root."""
