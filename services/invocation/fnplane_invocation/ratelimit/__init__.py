"""Rate limit counters that hold across replicas and survive restarts."""
