"""Workloads, and the instances that are made and placed for them."""
