"""Secrets: JSON objects under paths, each with a few versions."""
