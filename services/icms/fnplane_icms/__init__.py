"""Clusters, their capacity, and the instances that run on them."""
