"""Resolves the tags of container images to digests."""
