"""The Kubernetes client, object models and options that the agent and the operator share."""
