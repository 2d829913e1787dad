"""The Kubernetes runtime, which runs each instance as a pod with a worker sidecar, or as a Helm chart."""
