"""The `autoscaler` service: it sets each workload's wanted number of instances from its function's load."""
