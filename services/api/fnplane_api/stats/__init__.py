"""The last minutes of each version's calls, queue and instances."""
