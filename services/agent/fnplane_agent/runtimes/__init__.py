"""The ways to run instances: as processes or containers on the agent's host, or on Kubernetes."""
