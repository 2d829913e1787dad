"""Deploying a version, and following how it goes."""
