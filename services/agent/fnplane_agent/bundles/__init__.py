"""Fetches and caches bundles, and prepares the working directory and Python environment that an instance runs in."""
