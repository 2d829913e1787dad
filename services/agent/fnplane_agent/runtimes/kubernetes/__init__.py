"""The Kubernetes runtime, which runs each instance as a single pod with a sidecar, or as a Helm chart."""
