"""Reports a running task's progress and uploads its result files, from the agent or from a pod's sidecar."""
