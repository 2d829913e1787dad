"""Sets how many instances each workload should have, from the load that dispatchers report."""
