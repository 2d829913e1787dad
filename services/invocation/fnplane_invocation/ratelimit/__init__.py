"""Rate limit counters that are shared by all replicas of this service.

A counter survives a restart only if its time window is an hour or longer.
"""
