"""Downloading models and resources, and keeping them for the next instance."""
