"""The operator: it runs the agent that a cluster's `NVCFBackend` describes."""
