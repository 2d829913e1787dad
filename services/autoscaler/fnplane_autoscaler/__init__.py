"""Sets how many instances each workload should have, from its load."""
