"""Starts fnplane's server processes. This is the only package that wires services together."""
