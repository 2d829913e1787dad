"""Reports each version's recent calls, queue depth and instance count."""
