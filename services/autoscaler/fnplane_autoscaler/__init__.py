"""The `autoscaler` service, which decides from each function's load how many instances it should have."""
