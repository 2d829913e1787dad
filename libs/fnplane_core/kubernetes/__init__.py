"""What the agent and the operator share of Kubernetes."""
