"""Discovers the GPUs of a cluster's nodes, and derives instance types from them."""
