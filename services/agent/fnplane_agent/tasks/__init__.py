"""What stands beside a running task, in the agent or in a sidecar."""
