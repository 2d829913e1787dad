"""Helpers that render this repository's charts, and the values to render them with."""
