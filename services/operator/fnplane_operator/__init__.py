"""The Kubernetes operator, which installs and runs the agent that a cluster's `NVCFBackend` describes."""
