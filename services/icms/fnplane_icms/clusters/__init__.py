"""Registers, updates and deletes clusters, and shares them with other accounts."""
