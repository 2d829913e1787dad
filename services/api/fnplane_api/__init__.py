"""The `api` service, which manages accounts, functions, their versions and their deployments."""
