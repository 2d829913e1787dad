"""The Kubernetes client, object models and options that the agent and fnplane's Kubernetes operator share."""
