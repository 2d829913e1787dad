"""The agent's side of the control plane protocol: polling assignments, reconciling them, and heartbeats."""
