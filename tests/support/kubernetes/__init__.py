"""A real one-node Kubernetes for tests, and builders of Kubernetes objects."""
