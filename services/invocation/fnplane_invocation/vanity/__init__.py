"""Vanity hosts: an operator's own names and paths for functions, from one file."""
