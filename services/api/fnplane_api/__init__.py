"""Functions, their versions and their deployments."""
