"""Registers clusters with a control plane, and installs the agent on Kubernetes clusters."""
