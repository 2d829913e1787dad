"""Rate limit counters that are shared by all replicas of this service, and that survive restarts."""
